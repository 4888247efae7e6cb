"""Finding a model, on the Hub or in a folder, and fixing it to one snapshot."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import httpx
from huggingface_hub import HfApi, constants, errors, snapshot_download
from huggingface_hub.file_download import repo_folder_name

from .catalog import HUB_ID
from .disk import bytes_in
from .errors import InputError, TuneloftError
from .job_folder import Progress
from .prepared import Snapshot

WEIGHTS = "model*.safetensors"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
HUB_SECONDS = 20
UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.HfHubHTTPError)


@dataclass(frozen=True)
class Found:
    """A model whose config and tokenizer are on this machine. Its weights may not be yet."""

    snapshot: Snapshot
    # Weight files that the Hub has still to send.
    missing: dict[str, int] = field(default_factory=dict)
    hub_unreachable: bool = False


def find_model(name: str, revision: str | None = None) -> Found:
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return Found(_snapshot_in(folder.resolve(), name, None))
    if not HUB_ID.fullmatch(name):
        raise InputError(
            f"There is no folder {name!r}, and that is not a Hub id. "
            "Give the folder that holds config.json, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    try:
        return _find_on_hub(name, revision)
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Sign in at {constants.ENDPOINT}/{name} and accept its licence, then create a "
            "read token in your account's settings and give it at the Model step, or as HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}. Check it, or leave it empty.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder here nor a model on the Hub. Check the spelling; "
            "a private model needs a Hub token."
        ) from None
    except UNREACHABLE as error:
        return _find_in_cache(name, revision, error)


def download_weights(found: Found, progress: Progress) -> None:
    snapshot, total = found.snapshot, found.snapshot.weight_bytes
    if not found.missing:
        if not total:
            raise _no_weights(snapshot.name)
        return
    # Bytes on disk are the one measure that holds for every transport the Hub client may pick.
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=snapshot.name, repo_type="model"), "blobs")
    others = bytes_in(blobs) - (total - sum(found.missing.values()))
    pool = ThreadPoolExecutor(1)
    download = pool.submit(
        snapshot_download, snapshot.name, revision=snapshot.commit, allow_patterns=list(found.missing)
    )
    while wait([download], timeout=0.3).not_done:
        progress(f"Downloading {snapshot.name}", min(total, bytes_in(blobs) - others), total)
    try:
        download.result()
    except (*UNREACHABLE, errors.LocalEntryNotFoundError) as error:
        raise TuneloftError(
            f"The download of {snapshot.name} broke off ({type(error).__name__}). "
            "Check the connection and resume: the files that arrived are kept."
        ) from error


def _find_on_hub(name: str, revision: str | None) -> Found:
    info = HfApi().model_info(name, revision=revision, timeout=HUB_SECONDS)
    # Mirrors of the Hub may leave sizes out of a model's info, but give them in its listing.
    listing = HfApi().list_repo_tree(name, revision=info.sha)
    weights = {file.path: getattr(file, "size", 0) for file in listing if fnmatch(file.path, WEIGHTS)}
    if not weights:
        raise _no_weights(name)
    # Asked for by branch, the cache remembers the branch's commit, which `_find_in_cache` relies on.
    folder = Path(
        snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns="*/*")
    )
    snapshot = _snapshot_in(folder, name, folder.name).model_copy(
        update={"weight_bytes": sum(weights.values())}
    )
    return Found(snapshot, {file: size for file, size in weights.items() if not (folder / file).exists()})


def _find_in_cache(name: str, revision: str | None, cause: Exception) -> Found:
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns="config.json", local_files_only=True)
        )
    except errors.LocalEntryNotFoundError:
        folder = None
    if folder is None or not any(folder.glob(WEIGHTS)):
        answer = (
            f"status {cause.response.status_code}"
            if isinstance(cause, errors.HfHubHTTPError)
            else "no answer"
        )
        raise InputError(
            f"The Hub did not give {name} ({answer}), and it has not been downloaded before. "
            "Check the id and the connection, or give a folder that holds the model."
        )
    return Found(_snapshot_in(folder, name, folder.name), hub_unreachable=True)


def _snapshot_in(folder: Path, name: str, commit: str | None) -> Snapshot:
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{name} has no config.json, so it is not a transformers model. "
            "Give a whole model: not an adapter, a GGUF file or a parent folder."
        )
    return Snapshot(name=name, commit=commit, path=folder, weight_bytes=bytes_in(folder, WEIGHTS))


def _no_weights(name: str) -> InputError:
    return InputError(
        f"{name} has no model.safetensors weights. Choose a model in that format, "
        "or load it once with transformers and call save_pretrained."
    )
