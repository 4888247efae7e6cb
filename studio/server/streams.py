"""Server-sent events. They are read from the database, so they work whichever process is the dispatcher."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlmodel import select
from sse_starlette import EventSourceResponse, ServerSentEvent

from ..errors import NotFoundError
from ..queue import states
from ..store import history
from ..store.database import ChangeWatcher, Store, StoreError
from ..store.tables import ACTIVE, AnyJob, Job

POLL_SECONDS = 0.1
# Or nginx would hold a stream back, and spool a download to its own disk.
UNBUFFERED = {"X-Accel-Buffering": "no"}
STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    204: {"description": "The job has ended, and nothing is left to send."},
}


@dataclass(frozen=True)
class Batch:
    encoded: bytes
    last_id: int
    # Nothing follows this batch for now.
    caught_up: bool
    ended: bool


class Feed:
    """One watch on the database for all streams. Those that are at the same place share one query."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_change = asyncio.Event()
        self._batches: dict[tuple[str, int], asyncio.Task[Batch]] = {}

    async def watch(self) -> None:
        database = ChangeWatcher(self._store)
        while True:
            # The dispatcher reports the fault. Ending here would leave every stream waiting for good.
            with suppress(StoreError):
                if database.changed():
                    self._batches = {}
                    change, self._next_change = self._next_change, asyncio.Event()
                    change.set()
            await asyncio.sleep(POLL_SECONDS)

    async def events(self, job: Job, after: int) -> AsyncIterator[bytes]:
        """The job's events, until it has ended and all are sent."""
        while True:
            change = self._next_change
            batch = await self._batch(job, after)
            after = batch.last_id
            if batch.encoded:
                yield batch.encoded
            if batch.caught_up:
                if batch.ended:
                    return
                await change.wait()

    async def finished(self, job: AnyJob) -> AnyJob:
        """The job once it has ended. If it did not finish, its error is raised."""
        async for _ in self.events(job, job.last_event_id):
            pass
        return await run_in_threadpool(self._read_finished, job)

    def _read_finished(self, job: AnyJob) -> AnyJob:
        with self._store.read() as session:
            if (ended := session.get(type(job), job.id)) is None:
                raise NotFoundError("The job was deleted a moment ago. Ask for it again.")
        states.raise_unless_finished(ended)
        return ended

    async def _batch(self, job: Job, after: int) -> Batch:
        key, batches = (job.id, after), self._batches
        if key not in batches:
            batches[key] = asyncio.create_task(run_in_threadpool(self._read, job, after))
            batches[key].add_done_callback(lambda _: batches.pop(key))
        # One reader that leaves must not cancel the query for the others.
        return await asyncio.shield(batches[key])

    def _read(self, job: Job, after: int) -> Batch:
        table = type(job)
        with self._store.read() as session:
            state = session.exec(select(table.status, table.last_event_id).where(table.id == job.id)).first()
            events = history.events_after(session, job.id, after)
        status, newest = state or (None, 0)
        last_id = events[-1].id if events else after
        encoded = b"".join(
            ServerSentEvent(json.dumps(event.data), event=event.kind, id=str(event.id), sep="\n").encode()
            for event in events
        )
        return Batch(encoded, last_id, caught_up=not events or last_id >= newest, ended=status not in ACTIVE)


def feed_of(request: Request) -> Feed:
    feed: Feed = request.app.state.feed
    return feed


def stream(request: Request, job: Job, after: int) -> Response:
    if not job.active and after >= job.last_event_id:
        # The one answer after which a browser does not connect again.
        return Response(status_code=204)
    return EventSourceResponse(feed_of(request).events(job, after), sep="\n")
