"""What the Python API needs of a studio, whether it is this machine's or another's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from ..protocol.chat import Chunk, Conversation
from ..recipe import Recipe
from ..service.views import DatasetView, ExportView, RunView
from ..store.tables import RunSummary


class Connection(Protocol):
    def close(self) -> None: ...

    def add_path(self, path: Path) -> DatasetView:
        """A file or a folder of this machine."""

    def add_source(self, source: str) -> DatasetView:
        """Whatever else a recipe's `dataset` may be."""

    def upload(self, name: str, content: BinaryIO) -> DatasetView: ...

    def dataset(self, id: str) -> DatasetView: ...

    def make_version(self, id: str, changes: dict[str, Any]) -> DatasetView:
        """`changes` is the body of the route."""

    def start(self, recipe: Recipe) -> str:
        """The run's id."""

    def clone(self, id: str, changes: dict[str, Any]) -> str: ...

    def run(self, id_or_name: str) -> RunView: ...

    def runs(self) -> list[RunSummary]: ...

    def take_up(self, id: str) -> None:
        """See to it that a queued run gets its turn."""

    def stop(self, id: str) -> None: ...

    def resume(self, id: str) -> None: ...

    def metrics(self, id: str) -> list[dict[str, Any]]: ...

    def ask(self, model: str, conversation: Conversation) -> list[Chunk]: ...

    def start_export(self, id: str, format: str, quantisation: str | None, step: int | None) -> str: ...

    def export(self, id: str) -> ExportView: ...

    def stop_export(self, id: str) -> None: ...

    def export_files(self, id: str) -> dict[str, int]:
        """Each file's size, by its name."""

    def read_export(self, id: str, name: str) -> Iterator[bytes]: ...
