"""The push job: send an export that failed no check to the Hub, in one commit."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path

import httpx
from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ...errors import InputError, TuneloftError
from ...files import bytes_in
from ...models.hub_refusals import hub_refusal
from ...protocol.job_folder import JobFolder
from ...protocol.results import REPORT_FILE, ExportReport, PushReport
from ...protocol.specs import PushSpec
from ...units import size
from ..export.model_card import without_path
from ..reporting import announce, inform

# transformers would load these in place of, or on top of, the weights that are pushed.
LOADED_FILES = ("adapter_config.json", "model*.safetensors", "model.safetensors.index.json")


def run(spec: PushSpec, folder: JobFolder) -> PushReport:
    export = JobFolder(spec.export)
    report = _verified_report(export)
    try:
        validate_repo_id(spec.repo)
    except errors.HFValidationError:
        raise InputError(
            f"{spec.repo[:100]!r} is not a repository name. Write it as your-name/model-name, "
            "in letters, digits, hyphens, underscores and dots."
        ) from None
    token = get_token()
    # Checked here, because the HTTP library's own complaint would quote it.
    if not token or not re.fullmatch(r"[!-~]+", token):
        raise InputError(
            "Pushing needs a Hub token with write access. Save one in the studio, or set HF_TOKEN."
        )

    try:
        return _push(HfApi(token=token), spec, export.result, report, folder)
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        said = (error.server_message or "").replace(token, "[token]")[:300]
        if status == 401 and (refusal := hub_refusal(spec.repo, "model", error)):
            raise refusal from None
        if status in (403, 404):
            raise InputError(
                f"The Hub does not let this token write to {spec.repo} (status {status}: {said}). "
                "Check the name before the slash, and give a token with write access."
            ) from None
        raise TuneloftError(
            f"The Hub refused the push (status {status}: {said}). Push again later."
        ) from None
    except (httpx.TransportError, errors.OfflineModeIsEnabled, RuntimeError) as error:
        raise TuneloftError(
            f"The push to {constants.ENDPOINT} broke off ({type(error).__name__}). "
            "Check the connection and push again: large files that arrived are not sent twice."
        ) from None


def _verified_report(export: JobFolder) -> ExportReport:
    path = export.path / REPORT_FILE
    report = ExportReport.model_validate_json(path.read_bytes()) if path.exists() else None
    if not (report and report.downloadable):
        raise InputError("Only an export that passed its checks can be pushed. Export the run again.")
    if not export.result.is_dir() or bytes_in(export.result) != report.size_bytes:
        raise InputError(
            "This export's files have changed since they were checked. Delete it and export again."
        )
    return report


def _push(hub: HfApi, spec: PushSpec, files: Path, report: ExportReport, folder: JobFolder) -> PushReport:
    announce(folder, f"Opening {spec.repo}")
    url = hub.create_repo(spec.repo, private=spec.private, exist_ok=True)
    existing = hub.model_info(url.repo_id)
    if spec.private and not existing.private:
        raise InputError(
            f"{url.repo_id} exists and is public, so nothing was sent. Choose a new name, or push as public."
        )
    if existing.private and not spec.private:
        inform(folder, f"{url.repo_id} stays private. Its settings on the Hub can make it public.")
    paths = sorted(files.iterdir())
    others = {file.rfilename for file in existing.siblings or []} - {path.name for path in paths}
    clashes = sorted(name for name in others if any(fnmatch(name, pattern) for pattern in LOADED_FILES))
    if clashes and report.format != "gguf":
        raise InputError(
            f"{url.repo_id} holds {clashes[0]} of another model, which would be loaded with this one. "
            "Choose another name, or delete that model's files there."
        )

    announce(folder, f"Sending {size(report.size_bytes)} to {url.repo_id}")
    hub.create_commit(
        url.repo_id,
        [CommitOperationAdd(path.name, _as_published(path)) for path in paths],
        commit_message=f"Add the {report.format} export from Tuneloft",
    )
    return PushReport(url=str(url), private=bool(existing.private))


def _as_published(path: Path) -> Path | bytes:
    if path.name != "adapter_config.json":
        return path
    config = json.loads(path.read_bytes())
    if not config.get("revision"):  # The base is a folder, whose path is of use on this machine alone.
        config["base_model_name_or_path"] = without_path(config["base_model_name_or_path"])
    return json.dumps(config, indent=2).encode()
