"""`Studio`, and the runs that it gives. Each method imports what it needs, so that this module is light."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias

from ..errors import ConflictError, InputError
from ..files import typed_path

if TYPE_CHECKING:
    from ..protocol.specs import ExportFormat, Quantisation
    from ..protocol.verdict import Verdict
    from ..service.views import DatasetView, RunView
    from .connection import Connection


class DataFrame(Protocol):
    """Of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


Data: TypeAlias = "str | os.PathLike[str] | Iterable[Mapping[str, Any]] | DataFrame | DatasetView"
RunStatus = Literal["queued", "running", "finished", "stopped", "failed"]


class Studio:
    """This machine's home, with or without a server; or, with `url` and `token`, a studio that is running.

    `progress` turns the bar on or off. By default there is one in a terminal or a notebook.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, progress: bool | None = None
    ) -> None:
        self._progress = progress
        self._connection: Connection
        if url is not None:
            from .remote import RemoteConnection

            self._connection = RemoteConnection(url, token)
        elif token:
            raise InputError("A token is for a studio with a `url`. Give both, or neither for this machine.")
        else:
            from ..home import Home
            from .local import connection_to

            self._connection = connection_to(Home.from_environment())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A run that is training goes on."""
        self._connection.close()

    def train(
        self, model: str | os.PathLike[str], dataset: Data, *, wait: bool = True, **settings: Any
    ) -> StudioRun:
        """Start a run, and wait for its end. `settings` are a recipe's keys. An interrupt stops the run."""
        from ..recipe import parse_recipe
        from .rows import with_datasets

        values = with_datasets(self._connection, {"model": model, "dataset": dataset, **settings})
        return StudioRun(self, self._connection.start(parse_recipe(values)))._see_through(wait)

    def run(self, id_or_name: str) -> StudioRun:
        return StudioRun(self, self._connection.run(id_or_name).id)

    def runs(self) -> list[StudioRun]:
        """Newest first."""
        return [StudioRun(self, run.id) for run in self._connection.runs()]

    def add_dataset(self, data: Data, name: str | None = None) -> DatasetView:
        """Wait until it has been read. Rows with a `name` that is known are that dataset's next version."""
        from .progress import raise_if_failed, wait_for
        from .rows import add_data

        id = add_data(self._connection, data, name).id
        dataset = wait_for(lambda: self._connection.dataset(id), self._progress)
        raise_if_failed(dataset, dataset.bad_input)
        if dataset.table is None:
            raise ConflictError(f"The reading of {dataset.name} was stopped. Add it again.")
        return dataset

    def edit_dataset(
        self,
        dataset: str | DatasetView,
        *,
        edit: Mapping[int, Mapping[str, Any]] | None = None,
        exclude: Iterable[int] = (),
        add: Iterable[Mapping[str, Any]] | DataFrame = (),
        note: str = "",
    ) -> DatasetView:
        """A new version. `edit` has the cells to change, by row number."""
        from .rows import cells_of, new_rows

        try:
            edited = {index(row): cells_of(cells, f"Row {row}") for row, cells in (edit or {}).items()}
            changes = {"edit": edited, "exclude": list(map(index, exclude)), "note": note}
        except (TypeError, AttributeError):
            raise InputError("Name each row by its number, as in edit={12: {...}} or exclude=[40].") from None
        changes["add"] = new_rows(add)
        return self._connection.make_version(self.add_dataset(dataset).id, changes)


class StudioRun:
    """Each property says how the run is now."""

    def __init__(self, studio: Studio, id: str) -> None:
        self.id = id
        self._studio, self._connection = studio, studio._connection

    def __repr__(self) -> str:
        return f"<StudioRun {self.id}>"

    @property
    def details(self) -> RunView:
        """All that the API gives of a run: its recipe, audit, plan, notes and result."""
        return self._connection.run(self.id)

    @property
    def name(self) -> str:
        return self.details.name

    @property
    def status(self) -> RunStatus:
        return self.details.status.value

    @property
    def verdict(self) -> Verdict | None:
        """None until the run has finished, or if it held no rows out."""
        return self.details.verdict

    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step."""
        return self._connection.metrics(self.id)

    def wait(self) -> Self:
        """Until it has ended. If it fails, its error is raised. An interrupt only ends the wait."""
        return self._see_through(wait=True, stop_on_interrupt=False)

    def _see_through(self, wait: bool, stop_on_interrupt: bool = True) -> Self:
        from .progress import raise_if_failed, wait_for

        if wait:
            self._connection.take_up(self.id)
            stop = (lambda: self._connection.stop(self.id)) if stop_on_interrupt else None
            ended = wait_for(lambda: self.details, self._studio._progress, stop)
            raise_if_failed(ended, ended.bad_input)
        return self

    def stop(self) -> Self:
        """Returns once its checkpoint is saved."""
        self._connection.stop(self.id)
        return self.wait()

    def resume(self, *, wait: bool = True) -> Self:
        self._connection.resume(self.id)
        return self._see_through(wait)

    def clone(self, *, wait: bool = True, **changes: Any) -> StudioRun:
        """A run with the same recipe and rows, but for `changes`."""
        from .rows import with_datasets

        id = self._connection.clone(self.id, with_datasets(self._connection, changes))
        return StudioRun(self._studio, id)._see_through(wait)

    def chat(
        self,
        message: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        base: bool = False,
        temperature: float = 0,
        **sampling: Any,
    ) -> str:
        """The answer to a text or to a list of messages. `base` asks the model as it was before training.

        `sampling` takes `max_tokens`, `top_p`, `top_k`, `seed` and `stop`.
        """
        from ..service.playground import BASE
        from .progress import tell
        from .rows import conversation_of

        conversation = conversation_of(message, system, {"temperature": temperature, **sampling})
        chunks = self._connection.ask(self.id + BASE * base, conversation)
        for note in (chunk.text for chunk in chunks if chunk.kind == "note"):
            tell(note)
        return "".join(chunk.text for chunk in chunks if chunk.kind == "text")

    def export(
        self,
        format: ExportFormat,
        out: str | os.PathLike[str],
        *,
        quantisation: Quantisation | None = None,
        step: int | None = None,
    ) -> Path:
        """Write it, once it has passed its checks, to `out`: a new or empty folder of this machine."""
        from ..files import check_destination
        from .progress import copy_export, raise_if_failed, tell, wait_for

        folder, connection, progress = (
            typed_path(out).resolve(),
            self._connection,
            self._studio._progress,
        )
        check_destination(folder, "`out`")
        id = connection.start_export(self.id, format, quantisation, step)
        ended = wait_for(lambda: connection.export(id), progress, lambda: connection.stop_export(id))
        raise_if_failed(ended)
        copy_export(connection, id, folder, progress)
        for note in [f"Could not be checked. {ended.unchecked}"] * bool(ended.unchecked) + ended.notes:
            tell(note)
        return folder
