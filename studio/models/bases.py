"""Finding a run's base model again, and making sure that it is still the one that the run was given."""

from contextlib import suppress
from pathlib import Path

from ..errors import InputError, TuneloftError
from ..files import bytes_in
from ..home import Home
from ..protocol.job_folder import JobFolder
from ..protocol.manifest import Manifest
from ..protocol.results import Snapshot
from ..protocol.specs import Progress
from .fingerprints import fingerprint_of
from .snapshots import WEIGHTS, download_weights, find_model


def base_folder(manifest: Manifest, progress: Progress) -> Path:
    return confirmed(manifest.base, progress).path


def confirmed(base: Snapshot, progress: Progress) -> Snapshot:
    """The same model, with the path that it has now. Any other model in its place is refused."""
    if base.commit is None:
        folder = place_of(base)
    elif difference(base, base.path) is None:
        return base
    else:
        # The download cache was cleared, or the run restored elsewhere. The commit names the same files.
        found = find_model(base.name, base.commit)
        download_weights(found, progress)
        folder = found.snapshot.path
    if problem := difference(base, folder):
        raise InputError(f"{problem} {_remedy(base, folder)}")
    return base.model_copy(update={"path": folder})


def small_files_of(base: Snapshot) -> Path:
    """For a fully tuned run, which can do without its base: the folder may not exist."""
    if base.commit and not (base.path / "config.json").is_file():
        with suppress(TuneloftError):
            return find_model(base.name, base.commit).snapshot.path
    return place_of(base)


def place_of(base: Snapshot) -> Path:
    if base.path.exists():
        return base.path
    moved = moved_with_the_jobs(base.path, Home.from_environment().jobs)
    return moved if moved.exists() else base.path


def moved_with_the_jobs(path: Path, jobs: Path) -> Path:
    """A fully tuned run's weights, as another run's base, move with the folder of all jobs."""
    job = JobFolder(path.parent)
    return JobFolder(jobs / job.path.name).start if path == job.start else path


def difference(base: Snapshot, folder: Path) -> str | None:
    """A sentence that says how the folder is not this model, or None if it is."""
    if not _has_model(folder):
        return f"The run's base model is no longer in {folder}."
    if base.fingerprint is None:
        same_weights, same_config = bytes_in(folder, WEIGHTS) == base.weight_bytes, True
        # A mirror of the Hub may have given no sizes.
        same_weights |= not base.weight_bytes
    else:
        try:
            now = fingerprint_of(folder)
        except InputError as error:
            return f"The run's base model cannot be used. {error}"
        same_weights, same_config = (
            now.weights == base.fingerprint.weights,
            now.config == base.fingerprint.config,
        )
    if same_weights and same_config:
        return None
    what = "its config.json has" if same_weights else "its weights have"
    return f"The model in {folder} is not the run's base model: {what} changed since the run was started."


def doubt_about(base: Snapshot) -> str | None:
    """For a base that `confirmed` cannot vouch for."""
    if base.fingerprint or base.commit:
        return None
    return (
        "This run is from an older Tuneloft, which kept no fingerprint of its base model, so only the size "
        f"of the weights was compared. If {base.path} has held another model since, the results are wrong."
    )


def _has_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(path.is_file() for path in folder.glob(WEIGHTS))


def _remedy(base: Snapshot, folder: Path) -> str:
    if base.commit:
        return f"Remove it with `hf cache rm {base.commit}`, and it is downloaded again."
    if not _has_model(folder):
        return "Put it back there, or link that path to where it is now."
    return "Put the earlier files back, or train a new run on this model."
