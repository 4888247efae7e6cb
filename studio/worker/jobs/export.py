"""The export job: write the files, then have a fresh process load and check them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...errors import InputError, TuneloftError
from ...files import bytes_in, flush_to_disk, write_whole
from ...models.bases import base_folder, difference, doubt_about, small_files_of
from ...models.llama_cpp import require_llama_cpp
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import Manifest
from ...protocol.results import REPORT_FILE, Checked, ExportReport
from ...protocol.specs import ExportFormat, ExportSpec, Progress
from ...units import size
from ..export import checker
from ..export.comparison import DIFFERS, MATCHES, WITH_IMAGES
from ..export.llama_server import ServerKilled
from ..export.model_card import PROJECTOR_FILE, model_card
from ..export.support import supported_exports
from ..export.writing import write_export
from ..reporting import announce, progress_reporter

SMALL_FILES_BYTES = 64 * 2**20


def run(spec: ExportSpec, folder: JobFolder) -> ExportReport:
    manifest, out, work = Manifest.load(spec.source), folder.result, folder.path / "work"
    (folder.path / REPORT_FILE).unlink(missing_ok=True)
    for earlier in (out, work):
        shutil.rmtree(earlier, ignore_errors=True)
        earlier.mkdir()
    if spec.format != "gguf":
        checker.start_ahead(spec.kind == "export_now")
    try:
        is_adapter = spec.format == "adapter" and manifest.method != "full"
        checked = (_export_adapter if is_adapter else _export_whole)(spec, manifest, folder, work)
    except BaseException:
        shutil.rmtree(out)  # Half a model is of no use, and may be what filled the disk.
        raise
    finally:
        checker.dismiss()
        shutil.rmtree(work)
    report = ExportReport(
        format=spec.format,
        verified=not checked.unchecked and all(check.passed for check in checked.checks),
        checks=checked.checks,
        unchecked=checked.unchecked,
        size_bytes=bytes_in(out),
        quantisation=spec.quantisation if spec.format == "gguf" else None,
        step=manifest.step,
        notes=_notes(manifest, spec.format) + checked.notes,
    )
    write_whole(folder.path / REPORT_FILE, report)
    return report


def _export_adapter(spec: ExportSpec, manifest: Manifest, folder: JobFolder, work: Path) -> Checked:
    """Only the check needs the base."""
    progress = progress_reporter(folder)
    _require_disk(bytes_in(spec.source, "adapter_*"), folder.result)
    write_export(spec.source, None, "adapter", folder.result, progress)
    if spec.kind == "export_now" and manifest.base.commit and difference(manifest.base, manifest.base.path):
        why = "Its base model would have to be downloaded first. Export again when no other job is running."
        return Checked(checks=[], unchecked=why)
    try:
        base = base_folder(manifest, progress)
    except TuneloftError as error:
        return Checked(checks=[], unchecked=str(error))
    return _check_in_a_fresh_process(spec, base, folder, work)


def _export_whole(spec: ExportSpec, manifest: Manifest, folder: JobFolder, work: Path) -> Checked:
    """What cannot succeed is refused before any of it is done."""
    progress, out = progress_reporter(folder), folder.result
    if spec.format == "gguf":
        require_llama_cpp()
    base = None if manifest.method == "full" else base_folder(manifest, progress)
    offered, limits = supported_exports(manifest.method, base or spec.source, spec.source)
    if spec.format in limits:
        raise InputError(f"{limits[spec.format]} Export this run as {' or '.join(offered)}.")
    _require_disk(_bytes_in_16_bits(base or spec.source) * (2 if spec.format == "gguf" else 1), out)
    if spec.format == "gguf":
        return _export_gguf(spec, base, work, out, progress)
    write_export(spec.source, base, spec.format, out, progress)
    checked = _check_in_a_fresh_process(spec, base, folder, work)
    failed = {check.name for check in checked.checks if not check.passed}
    # A run in 16 bits is checked in 16, where wider files would change nothing.
    if base and failed and failed <= {MATCHES, DIFFERS, WITH_IMAGES} and manifest.plain_precision == "fp32":
        return _merge_in_32_bits(spec, base, folder, work)
    return checked


def _merge_in_32_bits(spec: ExportSpec, base: Path, folder: JobFolder, work: Path) -> Checked:
    """16 bits round away much of what a short run has changed."""
    checker.start_ahead()
    shutil.rmtree(folder.result)
    folder.result.mkdir()
    _require_disk(2 * _bytes_in_16_bits(base), folder.result)
    write_export(spec.source, base, "merged", folder.result, progress_reporter(folder), in_32_bits=True)
    checked = _check_in_a_fresh_process(spec, base, folder, work)
    checked.notes.append(
        "Merged in 16 bits, it did not match the trained model: rounding hides a small change. So it is "
        "stored in 32 bits, at twice the size. Load it in 32 bits too, as transformers does by default."
    )
    return checked


def _bytes_in_16_bits(model: Path) -> int:
    from ..model.stored import WeightFiles  # Imports torch, which an adapter does without.

    files = WeightFiles(model)
    return sum(map(files.bytes_in_16_bits, files.keys))


def _require_disk(weight_bytes: int, out: Path) -> None:
    needed, free = weight_bytes + SMALL_FILES_BYTES, shutil.disk_usage(out).free
    if free < needed:
        raise TuneloftError(
            f"This export needs {size(needed)}, and the disk that holds {out} has {size(free)} free. "
            "Free some space and export again."
        )


def _export_gguf(spec: ExportSpec, base: Path | None, work: Path, out: Path, progress: Progress) -> Checked:
    from ..export.gguf import GgufExport  # Imports transformers, which an adapter does without.

    merged = work / "merged"
    merged.mkdir()
    write_export(spec.source, base, "merged", merged, progress)
    export = GgufExport(require_llama_cpp(), spec.source, spec.quantisation, work, out, progress)
    export.convert(merged, base or small_files_of(export.manifest.base))
    card = model_card(export.manifest, "gguf", spec.quantisation)
    (out / "README.md").write_text(card, encoding="utf-8")
    try:
        return Checked(checks=export.finish())
    except ServerKilled as error:
        return Checked(checks=[], unchecked=str(error))


def _notes(manifest: Manifest, format: ExportFormat) -> list[str]:
    notes = []
    if manifest.method != "full" and (doubt := doubt_about(manifest.base)):
        notes.append(doubt)
    if manifest.quantised and format != "adapter":
        notes.append(
            "The adapter was merged into the 4-bit weights that it was trained on, widened to 16 bits."
        )
    elif manifest.base_stored_as and format != "adapter":
        notes.append(f"The base is stored in {manifest.base_stored_as.upper()}, and was widened to 16 bits.")
    if manifest.image_probes and format == "gguf":
        notes.append(f"For images, give llama-server `--mmproj {PROJECTOR_FILE}`. The Modelfile is for text.")
    return notes


def _check_in_a_fresh_process(spec: ExportSpec, base: Path | None, folder: JobFolder, work: Path) -> Checked:
    announce(folder, "Reloading the export to check it")
    beside_a_job = spec.kind == "export_now"
    # The disk writes the files out while the check reads them from memory.
    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush_to_disk, folder.result)
        process = checker.take(beside_a_job)
        checked = process.check(spec.source, base, folder.result, work, folder.log, beside_a_job)
    flushing.result()
    return checked
