"""The export job: write the files, then have a fresh process load and check them."""

import shutil
import subprocess
import sys
from pathlib import Path

from pydantic import TypeAdapter

from ..disk import bytes_in
from ..errors import InputError, TuneloftError
from ..job_folder import ExportFormat, ExportSpec, JobFolder, Progress
from ..llama_cpp import require_llama_cpp
from ..models import WEIGHTS, download_weights, find_model
from ..prepared import Check, ExportReport
from ..units import size
from .export_support import supported_exports
from .files import REPORT_FILE, editing, link_or_copy
from .manifest import Manifest, write_whole
from .model_card import model_card
from .reporting import announce, progress_reporter

# Only what is named here is exported: a result also holds rows of the data, and a checkpoint the optimizer.
TOKENIZER_FILES = ("tokenizer*", "chat_template.*", "*_tokens*.json", "vocab.*", "merges.txt", "*.tiktoken")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# What a merged model needs of its base, apart from weights and the tokenizer.
BASE_FILES = ("config.json", "generation_config.json", "*processor_config.json", "*.py")
MODEL_FILES = (WEIGHTS, "model.safetensors.index.json")
SMALL_FILES_BYTES = 64 * 2**20


def run(spec: ExportSpec, folder: JobFolder) -> ExportReport:
    manifest, progress, out = Manifest.load(spec.source), progress_reporter(folder), folder.result
    work = folder.path / "work"
    (folder.path / REPORT_FILE).unlink(missing_ok=True)
    for earlier in (out, work):
        shutil.rmtree(earlier, ignore_errors=True)
        earlier.mkdir()
    try:
        base = _make_ready(spec, manifest, out, progress)
        if spec.format == "gguf":
            checks = _export_gguf(spec, base, work, out, progress)
        else:
            write_export(spec.source, base, spec.format, out, progress)
            announce(folder, "Reloading the export to check it")
            checks = _check_in_a_fresh_process(spec.source, base, out, work)
    except BaseException:
        shutil.rmtree(out)  # Half a model is of no use, and may be what filled the disk.
        raise
    finally:
        shutil.rmtree(work)
    report = ExportReport(
        format=spec.format,
        verified=all(check.passed for check in checks),
        checks=checks,
        size_bytes=bytes_in(out),
        quantisation=spec.quantisation if spec.format == "gguf" else None,
        step=manifest.step,
        notes=_notes(manifest, spec.format),
    )
    write_whole(folder.path / REPORT_FILE, report)
    return report


def write_export(
    source: Path, base: Path | None, format: ExportFormat, out: Path, progress: Progress
) -> None:
    """An adapter or a merged model."""
    manifest = Manifest.load(source)
    wanted = (*TOKENIZER_FILES, *BASE_FILES, *(ADAPTER_FILES if format == "adapter" else MODEL_FILES))
    for path in source.iterdir():
        if any(map(path.match, wanted)):
            # Weights are large and never edited; the small files may be.
            (link_or_copy if path.match(WEIGHTS) else shutil.copyfile)(path, out / path.name)

    if format == "adapter":
        with editing(out / "adapter_config.json") as config:
            config.update(base_model_name_or_path=manifest.base.name, revision=manifest.base.commit)
    else:
        if base is not None:
            _merge_into(out, source, base, manifest, progress)
        _fit_configs(out, manifest)
    (out / "README.md").write_text(model_card(manifest, format), encoding="utf-8")


def base_folder(manifest: Manifest, progress: Progress) -> Path:
    if any(manifest.base.path.glob(WEIGHTS)):
        return manifest.base.path
    if manifest.base.commit is None:
        raise InputError(
            f"The run's base model is no longer in {manifest.base.path}. Put it back there, or link that "
            "path to where it is now."
        )
    # The download cache was cleared, or the run restored elsewhere. The commit brings the same files back.
    found = find_model(manifest.base.name, manifest.base.commit)
    download_weights(found, progress)
    return found.snapshot.path


def _make_ready(spec: ExportSpec, manifest: Manifest, out: Path, progress: Progress) -> Path | None:
    """Refuse what cannot succeed before any of it is done. Gives the base that an adapter needs."""
    if spec.format == "gguf":
        require_llama_cpp()
    needed, free = _bytes_needed(spec, manifest), shutil.disk_usage(out).free
    if free < needed:
        raise TuneloftError(
            f"This export needs {size(needed)}, and the disk that holds {out} has {size(free)} free. "
            "Free some space and export again."
        )
    base = None if manifest.method == "full" else base_folder(manifest, progress)
    offered, limits = supported_exports(manifest.method, base or spec.source, spec.source)
    if spec.format in limits:
        raise InputError(f"{limits[spec.format]} Export this run as {' or '.join(offered)}.")
    return base


def _bytes_needed(spec: ExportSpec, manifest: Manifest) -> int:
    if spec.format == "adapter":
        return bytes_in(spec.source, "adapter_*") + SMALL_FILES_BYTES
    # A base stored in 32 bits comes out at half this.
    model = bytes_in(spec.source, WEIGHTS) if manifest.method == "full" else manifest.base.weight_bytes
    return model * (2 if spec.format == "gguf" else 1) + SMALL_FILES_BYTES


def _export_gguf(
    spec: ExportSpec, base: Path | None, work: Path, out: Path, progress: Progress
) -> list[Check]:
    from .gguf_export import GgufExport  # Imports transformers, which an adapter does without.

    merged = work / "merged"
    merged.mkdir()
    write_export(spec.source, base, "merged", merged, progress)
    export = GgufExport(require_llama_cpp(), spec.source, spec.quantisation, work, out, progress)
    export.convert(merged, base)
    card = model_card(export.manifest, "gguf", spec.quantisation)
    (out / "README.md").write_text(card, encoding="utf-8")
    return export.finish()


def _notes(manifest: Manifest, format: ExportFormat) -> list[str]:
    notes = []
    if manifest.quantised and format != "adapter":
        notes.append(
            "The adapter was merged into the 4-bit weights that it was trained on, widened to 16 bits."
        )
    if format == "gguf" and "tools" in (manifest.chat_template or ""):
        notes.append("The Modelfile's template has no tool calls. For those, use llama-server.")
    return notes


def _merge_into(out: Path, adapter: Path, base: Path, manifest: Manifest, progress: Progress) -> None:
    from .merging import merge  # Imports torch, which the other exports do without.

    merge(adapter, base, manifest, out, progress)
    for path in (path for pattern in BASE_FILES for path in base.glob(pattern)):
        shutil.copyfile(path, out / path.name)


def _fit_configs(out: Path, manifest: Manifest) -> None:
    with editing(out / "config.json") as config:
        text = config.get("text_config", config)
        text["vocab_size"] = manifest.vocabulary_size
        for part in (config, text):
            part.pop("_name_or_path", None)
            for key in {"dtype", "torch_dtype"} & part.keys():
                part[key] = "bfloat16" if part[key] == "float32" else part[key]
            if part.get("use_cache") is False:  # Training turns it off.
                part["use_cache"] = True
        stops = config.get("eos_token_id")
    with editing(out / "generation_config.json") as generation:
        stops = generation.get("eos_token_id", stops)
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        generation["eos_token_id"] = list(dict.fromkeys([*manifest.stop_token_ids, *stops]))
        # With this mark, transformers would rebuild the file from the model's config.
        generation.pop("_from_model_config", None)
        generation.pop("use_cache", None)


def _check_in_a_fresh_process(source: Path, base: Path | None, out: Path, work: Path) -> list[Check]:
    report = work / "checks.json"
    command = [sys.executable, "-m", f"{__package__}.verifying", source, base or "", out, report]
    if status := subprocess.run(list(map(str, command)), check=False).returncode:
        detail = f"The check's process ended with status {status}, perhaps for lack of memory. See the log."
        return [Check(name="Loads", passed=False, detail=detail)]
    return TypeAdapter(list[Check]).validate_json(report.read_bytes())
