"""The export job: write the files, then have a fresh process load and check them."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..errors import InputError, TuneloftError
from ..job_folder import ExportFormat, ExportSpec, JobFolder, Progress
from ..models import WEIGHTS, download_weights, find_model
from ..planning.cards import GIB
from ..prepared import Check, ExportReport
from . import manifest as manifests
from .files import link_or_copy
from .manifest import Manifest
from .model_card import model_card
from .reporting import announce, progress_reporter

# What a merged model needs of its base, apart from weights and the tokenizer.
BASE_FILES = ("config.json", "generation_config.json", "*processor_config.json", "*.py")
NOT_EXPORTED = (manifests.FILE_NAME, "*.pt", "*.pth", "trainer_state.json")


def run(spec: ExportSpec, folder: JobFolder) -> ExportReport:
    manifest, progress, out = Manifest.load(spec.source), progress_reporter(folder), folder.result
    if manifest.method == "full" and spec.format == "adapter":
        raise InputError("This run tuned every weight, so it has no adapter. Export it as merged.")
    base = None if manifest.method == "full" else _base_folder(manifest, progress)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    write_export(spec.source, base, spec.format, out, progress)

    announce(folder, "Reloading the export to check it")
    checks = _check_in_a_fresh_process(spec.source, base, out, folder)
    return ExportReport(
        format=spec.format,
        verified=all(check.passed for check in checks),
        checks=checks,
        size_bytes=sum(path.stat().st_size for path in out.iterdir()),
    )


def write_export(
    source: Path, base: Path | None, format: ExportFormat, out: Path, progress: Progress
) -> None:
    manifest = Manifest.load(source)
    left_out = (*NOT_EXPORTED, "adapter_*") if format == "merged" else NOT_EXPORTED
    for path in source.iterdir():
        if path.is_file() and not any(map(path.match, left_out)):
            # Weights are large and never edited; the small files may be.
            (link_or_copy if path.match(WEIGHTS) else shutil.copyfile)(path, out / path.name)

    if format == "adapter":
        with _editing(out / "adapter_config.json") as config:
            config.update(base_model_name_or_path=manifest.base.name, revision=manifest.base.commit)
    else:
        if base is not None:
            _merge_into(out, source, base, manifest, progress)
        _fit_configs(out, manifest)
    (out / "README.md").write_text(model_card(manifest, format), encoding="utf-8")


def _base_folder(manifest: Manifest, progress: Progress) -> Path:
    if any(manifest.base.path.glob(WEIGHTS)):
        return manifest.base.path
    # The download cache has been cleared since the run. The commit brings the same files back.
    found = find_model(manifest.base.name, manifest.base.commit)
    download_weights(found, progress)
    return found.snapshot.path


def _merge_into(out: Path, adapter: Path, base: Path, manifest: Manifest, progress: Progress) -> None:
    if "quantization_config" in json.loads((base / "config.json").read_bytes()):
        raise InputError("The base model is stored quantised, so it cannot be merged. Export the adapter.")
    free = shutil.disk_usage(out).free
    if free < manifest.base.weight_bytes:
        raise TuneloftError(
            f"The merged model needs {manifest.base.weight_bytes / GIB:.1f} GiB, and the disk that holds "
            f"{out} "
            f"has {free / GIB:.1f} GiB free. Free some space and export again."
        )
    from .merging import merge  # Imports torch, which the other exports do without.

    merge(adapter, base, manifest, out, progress)
    for path in (path for pattern in BASE_FILES for path in base.glob(pattern)):
        shutil.copyfile(path, out / path.name)


def _fit_configs(out: Path, manifest: Manifest) -> None:
    with _editing(out / "config.json") as config:
        text = config.get("text_config", config)
        text["vocab_size"] = manifest.vocabulary_size
        for part in (config, text):
            for key in {"dtype", "torch_dtype"} & part.keys():
                part[key] = "bfloat16" if part[key] == "float32" else part[key]
            if part.get("use_cache") is False:  # Training turns it off.
                part["use_cache"] = True
        stops = config.get("eos_token_id")
    with _editing(out / "generation_config.json") as generation:
        stops = generation.get("eos_token_id", stops)
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        generation["eos_token_id"] = list(dict.fromkeys([*manifest.stop_token_ids, *stops]))
        # With this mark, transformers would rebuild the file from the model's config.
        generation.pop("_from_model_config", None)
        generation.pop("use_cache", None)


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(path.read_bytes()) if path.exists() else {}
    yield values
    path.write_text(json.dumps(values, indent=2) + "\n")


def _check_in_a_fresh_process(source: Path, base: Path | None, out: Path, folder: JobFolder) -> list[Check]:
    report = folder.path / "checks.json"
    command = [sys.executable, "-m", f"{__package__}.verifying", source, base or "", out, report]
    if status := subprocess.run(list(map(str, command)), check=False).returncode:
        detail = f"The check's process ended with status {status}, perhaps for lack of memory. See the log."
        return [Check(name="Loads", passed=False, detail=detail)]
    return TypeAdapter(list[Check]).validate_json(report.read_bytes())
