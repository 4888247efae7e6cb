"""Finding a model, on the Hub or in a folder, and fixing it to one snapshot."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import httpx
import huggingface_hub as hub  # Loads each function on first use, which the server's start is spared.
import psutil
from filelock import FileLock
from huggingface_hub import constants, errors

from ..errors import InputError, TuneloftError
from ..files import bytes_in, typed_path
from ..protocol.results import Snapshot
from ..protocol.specs import Progress
from .catalog import HUB_ID
from .formats import check_format, in_gguf
from .hub_refusals import hub_refusal, hub_trouble

WEIGHTS = "model*.safetensors"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
HUB_SECONDS = 20
PARTIAL = ".incomplete"
UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.HfHubHTTPError)
HUB_ERRORS = (*UNREACHABLE, errors.LocalEntryNotFoundError)


@dataclass(frozen=True)
class Found:
    """A model whose config and tokenizer are on this machine. Its weights may not be yet."""

    snapshot: Snapshot
    # Weight files that the Hub has still to send.
    missing: dict[str, int] = field(default_factory=dict)
    hub_unreachable: bool = False


def find_model(name: str, revision: str | None = None) -> Found:
    folder = typed_path(name)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return Found(_snapshot_in(folder.resolve(), name, None))
    if name.lower().endswith(".gguf") and os.path.isfile(folder):  # noqa: PTH113
        raise in_gguf(name)
    if not HUB_ID.fullmatch(name):
        raise _no_such_name(name)
    try:
        return _find_on_hub(name, revision)
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}. Check it, or leave it empty.") from None
    except errors.HFValidationError:
        raise _no_such_name(name) from None
    except HUB_ERRORS as error:
        # A token that has expired, or a proxy in the way, need not stop what is on this machine.
        if isinstance(error, errors.RepositoryNotFoundError) and (
            refusal := hub_refusal(name, "model", error)
        ):
            raise refusal from None
        return _find_in_cache(name, revision, error)


def _no_such_name(name: str) -> InputError:
    return InputError(
        f"There is no folder {name!r}, and that is not a Hub id. "
        "Give the folder that holds config.json, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def download_weights(found: Found, progress: Progress) -> None:
    snapshot, total = found.snapshot, found.snapshot.weight_bytes
    if not found.missing:
        if not total:
            raise _no_weights(snapshot.name)
        return
    _remove_partial_downloads()
    # Bytes on disk are the one measure that holds for every transport the Hub client may pick.
    blobs = Path(
        constants.HF_HUB_CACHE,
        hub.file_download.repo_folder_name(repo_id=snapshot.name, repo_type="model"),
        "blobs",
    )
    others = bytes_in(blobs) - (total - sum(found.missing.values()))
    pool = ThreadPoolExecutor(1)
    download = pool.submit(
        hub.snapshot_download, snapshot.name, revision=snapshot.commit, allow_patterns=list(found.missing)
    )
    try:
        while wait([download], timeout=0.3).not_done:
            progress(f"Downloading {snapshot.name}", min(total, bytes_in(blobs) - others), total)
        download.result()
    except HUB_ERRORS as error:
        raise hub_refusal(snapshot.name, "model", error) or TuneloftError(
            f"The download of {snapshot.name} broke off ({hub_trouble(error)}). "
            "Check the connection and resume: the files that arrived are kept."
        ) from error
    finally:
        # After a Stop the client's threads end with the process, without clearing up.
        for file in psutil.Process().open_files() if not download.done() else ():
            if file.path.endswith(PARTIAL):
                Path(file.path).unlink(missing_ok=True)


def _remove_partial_downloads() -> None:
    """What a killed download left. The client never goes on with it, and holds a lock while it writes."""
    cache = Path(constants.HF_HUB_CACHE)
    for file in cache.glob(f"models--*/blobs/*.????????{PARTIAL}"):
        lock = cache / ".locks" / file.parents[1].name / f"{file.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            file.unlink()


def _find_on_hub(name: str, revision: str | None) -> Found:
    info = hub.HfApi().model_info(name, revision=revision, timeout=HUB_SECONDS)
    commit = info.sha
    if any(file.rfilename == "config.json" for file in info.siblings or ()):
        # A mirror's info may lag behind its files, so the commit is the one that a file comes with.
        # Asked for by branch, the cache also remembers that commit, which `_find_in_cache` relies on.
        commit = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
    # Mirrors may leave sizes out of a model's info, but give them in its listing.
    listing = {
        file.path: getattr(file, "size", 0) for file in hub.HfApi().list_repo_tree(name, revision=commit)
    }
    weights = {file: size for file, size in listing.items() if fnmatch(file, WEIGHTS)}
    folder = Path(
        hub.snapshot_download(name, revision=commit, allow_patterns=SMALL_FILES, ignore_patterns="*/*")
    )
    originals = [tag.rpartition(":")[2] for tag in info.tags or () if tag.startswith("base_model:")]
    check_format(name, folder, listing, originals[0] if originals else None)
    if not weights:
        raise _no_weights(name)
    snapshot = _snapshot_in(folder, name, folder.name).model_copy(
        update={"weight_bytes": sum(weights.values())}
    )
    return Found(snapshot, {file: size for file, size in weights.items() if not (folder / file).exists()})


def _find_in_cache(name: str, revision: str | None, cause: Exception) -> Found:
    try:
        folder = Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns="config.json", local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        folder = None
    if folder is None or not any(folder.glob(WEIGHTS)):
        raise hub_refusal(name, "model", cause) or InputError(
            f"The Hub did not give {name} ({hub_trouble(cause)}), and it has not been downloaded before. "
            "Check the connection and try again, or give a folder that holds the model."
        )
    return Found(_snapshot_in(folder, name, folder.name), hub_unreachable=True)


def _snapshot_in(folder: Path, name: str, commit: str | None) -> Snapshot:
    check_format(name, folder, [path.name for path in folder.iterdir()])
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{name} has no config.json, so it is not a transformers model. "
            "Give the model's own folder, and not the one above it."
        )
    return Snapshot(name=name, commit=commit, path=folder, weight_bytes=bytes_in(folder, WEIGHTS))


def _no_weights(name: str) -> InputError:
    return InputError(
        f"{name} has no model.safetensors weights. Choose a model in that format, "
        "or load it once with transformers and call save_pretrained."
    )
