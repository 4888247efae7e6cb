"""What needs what: each run's datasets, base model and starting point, and what the active jobs use."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Select
from sqlmodel import Session

from ..errors import InputError
from ..models.bases import moved_with_the_jobs
from ..protocol.job_folder import JobFolder
from ..protocol.manifest import Manifest
from ..queue import states
from ..queue.kinds import KINDS, kind_of
from ..store.database import Store
from ..store.json_columns import json_at
from ..store.tables import Dataset, Job, Run, Status

NAMES_SHOWN = 5


@dataclass(frozen=True)
class RunNeeds:
    id: str
    name: str
    status: Status
    stage: str
    sweep_id: str | None
    dataset_ids: list[str]
    start_from: str | None
    # Its base model's commit on the Hub, and the folder that it is loaded from.
    commit: str | None
    base: Path | None


@dataclass(frozen=True)
class Offshoot:
    """An export, an evaluation or a push."""

    table: type[Job]
    id: str


class Dependents:
    """As one session sees them. Only a few values of each run are read, however many there are."""

    def __init__(self, store: Store, session: Session) -> None:
        self._store, self._session = store, session

    @cached_property
    def active(self) -> list[Job]:
        return states.active_jobs(self._session)

    @cached_property
    def runs(self) -> dict[str, RunNeeds]:
        """Oldest first."""
        run = Run.metadata.tables["run"].c
        query: Select[Any] = Select(
            *run["id", "name", "status", "stage", "sweep_id", "model", "dataset_id", "eval_dataset_id"],
            json_at(run.recipe, "$.start_from").label("start_from"),
            json_at(run.recipe, "$.mix").label("mix"),
            json_at(run.prepared, "$.model.commit").label("commit"),
            json_at(run.prepared, "$.model.path").label("base"),
        )
        rows = self._session.connection().execute(query.order_by(run.created_at))
        return {row.id: self._needs(row) for row in rows}

    def _needs(self, row: Any) -> RunNeeds:
        commit, base = row.commit, row.base or row.model
        if row.start_from and not row.base:
            # It has not been prepared yet. An adapter brings its base with it.
            with suppress(OSError, ValueError, InputError):
                earlier = Manifest.load(self.folder(row.id).start)
                if earlier.method != "full":
                    commit, base = earlier.base.commit, earlier.base.path
        return RunNeeds(
            id=row.id,
            name=row.name,
            status=row.status,
            stage=row.stage,
            sweep_id=row.sweep_id,
            dataset_ids=[id for id in (row.dataset_id, row.eval_dataset_id, *_mixed(row.mix)) if id],
            start_from=row.start_from,
            commit=commit,
            base=path if (path := Path(str(base))).is_absolute() else None,
        )

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self._store.home.jobs / job_id)

    def based_in(self, folder: Path) -> list[RunNeeds]:
        """The runs whose base model is this folder, or is inside it."""
        return self._by_folder.get(folder, [])

    def continuing(self, run_id: str) -> list[RunNeeds]:
        return self._by_start.get(run_id, [])

    def reading(self, dataset_id: str) -> list[RunNeeds]:
        return self._by_dataset.get(dataset_id, [])

    def on_commit(self, commit: str) -> list[RunNeeds]:
        return [run for run in self.runs.values() if run.commit == commit]

    def in_sweep(self, sweep_id: str) -> list[RunNeeds]:
        return self._by_sweep.get(sweep_id, [])

    def offshoots(self, run_id: str) -> list[Offshoot]:
        return self._offshoots.get(run_id, [])

    def jobs_on(self, run_id: str) -> list[Job]:
        """Those that are active, with the run itself if it is."""
        return [job for job in self.active if kind_of(job).run_id(job) == run_id]

    def places_of_base(self, run: RunNeeds) -> set[Path]:
        """Where it was when the run was prepared, and where it is if the home has moved since."""
        return {run.base, moved_with_the_jobs(run.base, self._store.home.jobs)} if run.base else set()

    def label(self, run_id: str) -> str:
        """A run's name, with its id where another has the same."""
        name = self.runs[run_id].name
        return name if self._names[name] == 1 else f"{name} ({run_id})"

    def listed(self, runs: Iterable[RunNeeds]) -> str:
        return in_words([self.label(run.id) for run in runs])

    def describe(self, jobs: Iterable[Job]) -> str:
        return in_words(list(dict.fromkeys(map(self._describe, jobs))))

    def _describe(self, job: Job) -> str:
        kind = kind_of(job)
        if isinstance(job, Run):
            return f"the run {self.label(job.id)}"
        if isinstance(job, Dataset):
            return f"the import of {job.name}"
        if (run_id := kind.run_id(job)) in self.runs:
            return f"the {kind.noun} of {self.label(str(run_id))}"
        return f"the {kind.noun}"

    def _index(self, keys_of: Callable[[RunNeeds], Iterable[Any]]) -> dict[Any, list[RunNeeds]]:
        index = defaultdict(list)
        for run in self.runs.values():
            for key in set(keys_of(run)):
                index[key].append(run)
        return index

    @cached_property
    def _by_folder(self) -> dict[Path, list[RunNeeds]]:
        return self._index(lambda run: (up for at in self.places_of_base(run) for up in (at, *at.parents)))

    @cached_property
    def _by_start(self) -> dict[str, list[RunNeeds]]:
        return self._index(lambda run: [run.start_from])

    @cached_property
    def _by_dataset(self) -> dict[str, list[RunNeeds]]:
        return self._index(lambda run: run.dataset_ids)

    @cached_property
    def _by_sweep(self) -> dict[str, list[RunNeeds]]:
        return self._index(lambda run: [run.sweep_id])

    @cached_property
    def _names(self) -> Counter[str]:
        return Counter(run.name for run in self.runs.values())

    @cached_property
    def _offshoots(self) -> dict[str, list[Offshoot]]:
        found = defaultdict(list)
        for table in (table for table in KINDS if "run_id" in table.model_fields):
            columns = table.metadata.tables[str(table.__tablename__)].c
            query: Select[Any] = Select(columns.id, columns.run_id)
            for row in self._session.connection().execute(query):
                found[row.run_id].append(Offshoot(table, row.id))
        return found


def _mixed(stored: str | None) -> list[str]:
    """The ids in a stored recipe's `mix`, which may be damaged."""
    with suppress(ValueError, TypeError, KeyError):
        return [str(entry["dataset"]) for entry in json.loads(stored or "[]")]
    return []


def in_words(names: list[str]) -> str:
    if len(names) > NAMES_SHOWN + 1:
        names = [*names[:NAMES_SHOWN], f"{len(names) - NAMES_SHOWN:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
