"""What each Delete and Free would cost, and what stands in its way. Dialogs show it; deleting obeys it."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from sqlmodel import col, func, select

from ..data.editing import shares_rows
from ..errors import ConflictError
from ..files import remove
from ..models.bases import difference
from ..protocol.job_folder import JobFolder
from ..queue.kinds import kind_of
from ..store.database import table_folder
from ..store.tables import Dataset, Evaluation, Export, Generation, Job, Push, Run, Status, UnsavedRow
from . import versions
from .dependents import Dependents, RunNeeds, in_words


class Removal(BaseModel):
    title: str
    # What it costs.
    consequence: str
    # Why it is refused for now, and what to do first.
    obstacle: str | None = None

    def check(self) -> None:
        if self.obstacle:
            raise ConflictError(self.obstacle)


class Removals(Dependents):
    def of_run(self, run: Run) -> Removal:
        label, offshoots = self.label(run.id), self.offshoots(run.id)
        counts = Counter(one.table for one in offshoots)
        result = "fully tuned weights" if run.method == "full" else "adapter"
        lost = [result] * (run.status == Status.finished) + ["metrics"]
        lost += _counted(len(self.folder(run.id).kept_steps()), "checkpoint")
        lost += _counted(counts[Export], "export") + _counted(counts[Evaluation], "score")
        said = [f"Deletes the run for good, with its {in_words(lost)}."]
        if counts[Push]:
            said.append("What was pushed stays on the Hub.")
        if run.sweep_id and len(self.in_sweep(run.sweep_id)) == 1:
            said.append("Its sweep goes too, since this is its last run.")
        if heirs := self.continuing(run.id):
            said.append(
                f"What was trained further from it has a copy, and still works: {self.listed(heirs)}."
            )
        ids = [run.id, *(one.id for one in offshoots)]
        users = {user.id: user for id in ids for user in self._others_in(id, run.id)}
        if users:
            said.append(f"The base model of {self.listed(users.values())} is among its files, and is kept.")
        obstacle = None
        if run.active:
            obstacle = f"{label} is {run.status}. Stop it, then delete it."
        elif busy := self.jobs_on(run.id):
            obstacle = f"{label} is being {kind_of(busy[0]).done_to_run}. Wait for that, then delete it."
        return Removal(title=label, consequence=" ".join(said), obstacle=obstacle)

    def of_checkpoints(self, run: Run) -> Removal:
        folder = self.folder(run.id)
        steps = folder.kept_steps()
        if run.status == Status.finished:
            said = ["The result stays."]
        else:
            said = [
                "Resuming starts at the first step" + (f", not after step {steps[-1]:,}." if steps else ".")
            ]
        if steps:
            which = f"Step{'s' * (len(steps) > 1)} {in_words([f'{step:,}' for step in steps])}"
            said.append(f"{which} can no longer be exported or scored. Exports that were made stay.")
        obstacle = self._used_by(self.jobs_on(run.id)) or self._base_of(self.based_in(folder.checkpoints))
        title = f"Checkpoints of {self.label(run.id)}"
        return Removal(title=title, consequence=" ".join(said), obstacle=obstacle)

    def of_export(self, export: Export) -> Removal:
        step = f"step {export.checkpoint:,}" if export.checkpoint else None
        what = " ".join(filter(None, [export.format, export.quantisation, step]))
        if why := self.why_not_again(export):
            cost = f"It cannot be exported again, since {why}."
        elif step:
            cost = f"It can be exported again for as long as the checkpoint at {step} is kept."
        else:
            cost = "The run can be exported again."
        obstacle = self._base_of(self.based_in(self.folder(export.id).path))
        if export.active:
            obstacle = "This export is under way. Stop it, then delete it."
        elif any(isinstance(job, Push) and job.export_id == export.id for job in self.active):
            obstacle = "This export is being pushed. Wait for that, then delete it."
        title = f"Export of {self.label(export.run_id)} ({what})"
        return Removal(title=title, consequence=cost, obstacle=obstacle)

    def of_evaluation(self, evaluation: Evaluation) -> Removal:
        said = ["Deletes this score and its answers."]
        if why := self.why_not_again(evaluation):
            said.append(f"It cannot be scored again, since {why}.")
        elif self._session.get(Dataset, evaluation.dataset_id) is None:
            said.append(f"To score it again, {evaluation.dataset_name} has to be added again.")
        obstacle = "This scoring is under way. Stop it, then delete it." if evaluation.active else None
        title = f"Score of {self.label(evaluation.run_id)} on {evaluation.dataset_name}"
        return Removal(title=title, consequence=" ".join(said), obstacle=obstacle)

    def why_not_again(self, job: Export | Evaluation) -> str | None:
        """What it was made from, and is gone."""
        run, folder = self._session.get_one(Run, job.run_id), self.folder(job.run_id)
        if job.checkpoint is not None and job.checkpoint not in folder.kept_steps():
            return f"the checkpoint at step {job.checkpoint:,} is gone"
        if job.checkpoint is None and not (run.adapter_stored or folder.result.is_dir()):
            return f"the run's weights are gone from {folder.result}"
        without_base = isinstance(job, Export) and (job.format == "adapter" or run.method == "full")
        if without_base or run.prepared is None or (base := run.prepared.model).commit:
            return None
        if any(difference(base, place) is None for place in self.places_of_base(self.runs[run.id])):
            return None
        return f"its base model is no longer in {base.path}"

    def of_dataset(self, dataset: Dataset) -> Removal:
        said, source = [], Path(dataset.source)
        if dataset.edit:
            again = "needs another version to be chosen"
            said.append("It was edited here, so no file holds these rows unless you have downloaded them.")
        elif dataset.from_hub:
            again = "fetches the Hub's newest version, which may differ"
        elif (
            source.is_absolute()
            and source.exists()
            and not source.is_relative_to(self.folder(dataset.id).path)
        ):
            again = f"reads {source} as it is then"
        else:
            again = "needs the same file to be added again"
            said.append("The studio knows of no other copy of these rows.")
        if runs := self.reading(dataset.id):
            said.append(f"Its runs stay: {self.listed(runs)}. Cloning one {again}.")
        else:
            said.append("No run has used it.")
        if unprepared := [run for run in runs if run.status != Status.finished and run.stage != "train"]:
            said.append(f"So does resuming {self.listed(unprepared)}.")
        cut_short = select(Generation.id).filter_by(dataset_id=dataset.id, trial=False, result_id=None)
        for generations in _counted(len(self._session.exec(cut_short).all()), "unfinished generation"):
            said.append(f"It is the source of {generations}, which cannot go on without it.")
        said += self._about_versions(dataset)
        obstacle = self._used_by([job for job in self.active if dataset.id in job.dataset_ids], dataset.name)
        if dataset.active:
            obstacle = f"{dataset.name} is still being read. Wait for that, then delete it."
        return Removal(title=self._label_of(dataset), consequence=" ".join(said), obstacle=obstacle)

    def _about_versions(self, dataset: Dataset) -> Iterator[str]:
        waiting = select(func.count()).where(col(UnsavedRow.dataset_id) == dataset.id)
        for unsaved in _counted(self._session.exec(waiting).one(), "unsaved change"):
            yield f"You lose {unsaved} to it."
        if any(one.id != dataset.id for one in versions.family_of(self._session, dataset)):
            yield "Its other versions stay whole."
        if sharing := [str(one.version) for one in self.sharing_rows_with(dataset)]:
            which = f"version{'s' * (len(sharing) > 1)} {in_words(sharing)}"
            yield f"It shares its unchanged rows with {which}, so their room is not freed."

    def sharing_rows_with(self, dataset: Dataset) -> list[Dataset]:
        """The other versions whose folders hold the same files on the disk. Oldest first."""
        own, family = table_folder(self._store, dataset.id), versions.family_of(self._session, dataset)
        others = (one for one in reversed(family) if one.id != dataset.id and versions.are_akin(one, dataset))
        return [one for one in others if shares_rows(own, table_folder(self._store, one.id))]

    def of_cache(self) -> Removal:
        return Removal(
            title="Tokens, adapter folders and compiled kernels",
            consequence="They are made again when they are needed.",
            obstacle=self._used_by(self.active),
        )

    def of_leftovers(self) -> Removal:
        title = "Left by interrupted uploads and deletions"
        return Removal(title=title, consequence="Nothing in this studio uses them.")

    def of_orphan(self, id: str, places: Sequence[Path]) -> Removal:
        return Removal(
            title=f"Weights or rows without a record ({id})",
            consequence="The database does not hold them, as after it was moved away or replaced, so this "
            f"may be the only copy. To keep it, copy {in_words(list(map(str, places)))}.",
            obstacle=self._base_of([run for place in places for run in self.based_in(place)]),
        )

    def of_kept_base(self, id: str) -> Removal:
        users = self.based_in(self.folder(id).path)
        return Removal(
            title=f"Base model from a deleted run ({id})",
            consequence="It goes with the last run that needs it." if users else "No run needs it now.",
            obstacle=self._base_of(users),
        )

    def of_model(self, name: str, commit: str, folder: Path) -> Removal:
        users = self.on_commit(commit)
        cost = (
            f"It is the base of {self.listed(users)}. It is downloaded again when it is needed, if the Hub "
            "still has it, also by other programs that use it."
        )
        # A run that was given the folder itself does not know where to download it from.
        pinned = [run for run in self.based_in(folder) if not run.commit]
        obstacle = self._used_by(self.active) or self._base_of(pinned)
        if unfinished := [run for run in users if run.status != Status.finished]:
            obstacle = f"It is needed to finish {self.listed(unfinished)}. Finish or delete that first."
        return Removal(title=name, consequence=cost, obstacle=obstacle)

    def _label_of(self, dataset: Dataset) -> str:
        same = select(Dataset.id).filter_by(name=dataset.name, version=dataset.version)
        has_versions = any(one.version > 1 for one in versions.family_of(self._session, dataset))
        title = f"{dataset.name}, version {dataset.version}" if has_versions else dataset.name
        return (
            f"{title} ({dataset.id})"
            if self._session.exec(same.where(Dataset.id != dataset.id)).first()
            else title
        )

    def _used_by(self, jobs: Sequence[Job], what: str = "this") -> str | None:
        if not jobs:
            return None
        return f"A job is using {what}: {self.describe(jobs)}. Let it end, or stop it, first."

    def _base_of(self, runs: Sequence[RunNeeds]) -> str | None:
        return f"This is the base model of {self.listed(runs)}. Delete that first." if runs else None

    def _others_in(self, job_id: str, run_id: str) -> list[RunNeeds]:
        return [user for user in self.based_in(self.folder(job_id).path) if user.id != run_id]

    def folders_going_with(self, run: Run) -> dict[Path, list[Path]]:
        """Each, with the places inside it that must stay, as other runs' base models."""
        ids = [run.id, *(one.id for one in self.offshoots(run.id))]
        for place in self.places_of_base(self.runs[run.id]):
            if place.is_relative_to(jobs := self._store.home.jobs):
                ids += [
                    id for id in place.relative_to(jobs).parts[:1] if self.folder(id).kept_as_base.exists()
                ]
        return {
            self.folder(id).path: [
                at for user in self._others_in(id, run.id) for at in self.places_of_base(user)
            ]
            for id in ids
        }


def remove_sparing(folder: Path, spared: Sequence[Path]) -> None:
    if not spared:
        shutil.rmtree(folder, ignore_errors=True)
        return
    _remove_around(folder, spared)
    with suppress(OSError):
        JobFolder(folder).kept_as_base.touch()


def _remove_around(folder: Path, spared: Sequence[Path]) -> None:
    for path in folder.glob("*") if folder not in spared else ():
        if any(place.is_relative_to(path) for place in spared):
            _remove_around(path, spared)
        else:
            remove(path)


def _counted(count: int, noun: str) -> list[str]:
    return [f"{count:,} {noun}{'s' * (count > 1)}"] if count else []
