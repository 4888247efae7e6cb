"""This machine's home. Without a server, a thread of this process dispatches the jobs that it asks for."""

import asyncio
import atexit
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from ..home import Home
from ..protocol.chat import Chunk, Conversation, Question
from ..queue.dispatcher import Dispatcher
from ..recipe import Recipe
from ..service import datasets, editing, exports, playground, records, runs
from ..service.views import DatasetView, ExportView, RunView
from ..store.database import Store
from ..store.tables import AnyJob, Dataset, Export, RunSummary

BLOCK_BYTES = 2 * 2**20


class LocalConnection:
    def __init__(self, home: Home) -> None:
        self._store = Store(home)
        self._store.reserve.top_up()
        self._ours: set[str] = set()
        self._dispatching: ExitStack | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    @property
    def store(self) -> Store:
        """Kept up to date from the first use on: workers may have gone on with nobody to follow them."""
        with self._lock:
            if self._dispatching is None:
                dispatcher, self._dispatching = Dispatcher(self._store, only=self._ours), ExitStack()
                dispatcher.tick()
                self._dispatching.enter_context(dispatcher.in_background())
        return self._store

    def close(self) -> None:
        with self._lock:
            if self._dispatching:
                self._dispatching.close()
            self._dispatching = None

    def _own(self, job: AnyJob) -> AnyJob:
        self._ours.update([job.id, *job.dataset_ids])
        return job

    def add_path(self, path: Path) -> DatasetView:
        return self.add_source(str(path))

    def add_source(self, source: str) -> DatasetView:
        return DatasetView.of(self._own(datasets.add_dataset(self.store, source)))

    def upload(self, name: str, content: BinaryIO) -> DatasetView:
        return DatasetView.of(self._own(datasets.upload_dataset(self.store, name, content)))

    def dataset(self, id: str) -> DatasetView:
        return DatasetView.of(records.get(self.store, Dataset, id))

    def make_version(self, id: str, changes: dict[str, Any]) -> DatasetView:
        return DatasetView.of(editing.make_version(self.store, id, **changes))

    def start(self, recipe: Recipe) -> str:
        return self._own(runs.start_run(self.store, recipe)).id

    def clone(self, id: str, changes: dict[str, Any]) -> str:
        return self.start(runs.clone_recipe(self.store, id, changes))

    def run(self, id_or_name: str) -> RunView:
        return RunView.of(runs.run_history(self.store, id_or_name, points=0))

    def runs(self) -> list[RunSummary]:
        return runs.list_runs(self.store)

    def take_up(self, id: str) -> None:
        self._own(runs.get_run(self.store, id))

    def stop(self, id: str) -> None:
        runs.stop_run(self.store, id)

    def resume(self, id: str) -> None:
        self._own(runs.resume_run(self.store, id))

    def metrics(self, id: str) -> list[dict[str, Any]]:
        return runs.run_history(self.store, id).metrics

    def ask(self, model: str, conversation: Conversation) -> list[Chunk]:
        question = playground.question_for(self.store, model, conversation)
        self._ours.add(playground.CHAT_ID)
        interrupted = threading.Event()
        # A notebook's own thread has an event loop running already.
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(asyncio.run, self._hear(question, interrupted)).result()
        finally:
            interrupted.set()
            thread.shutdown(wait=False)

    async def _hear(self, question: Question, interrupted: threading.Event) -> list[Chunk]:
        chunks = []
        async with aclosing(playground.ask(self._store, question)) as replies:
            async for reply in replies:
                if interrupted.is_set():
                    break
                chunks += [reply] if isinstance(reply, Chunk) else []
        return chunks

    def start_export(self, id: str, format: str, quantisation: str | None, step: int | None) -> str:
        return self._own(exports.start_export(self.store, id, format, quantisation, step)).id

    def export(self, id: str) -> ExportView:
        return ExportView.of(records.get(self.store, Export, id))

    def stop_export(self, id: str) -> None:
        records.stop(self.store, Export, id)

    def export_files(self, id: str) -> dict[str, int]:
        return exports.file_sizes(self.store, id)

    def read_export(self, id: str, name: str) -> Iterator[bytes]:
        with exports.export_file(self.store, id, name).open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block


@cache
def connection_to(home: Home) -> LocalConnection:
    """One for each home, however often a notebook's cell is run."""
    return LocalConnection(home)
