"""Puts a question to the playground's worker, starting it if need be, and relays the reply."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from ..chat_protocol import REPLIES, Done, Piece, Question, Refusal
from ..errors import ConflictError, InputError, TuneloftError
from ..store.database import Store
from ..store.tables import Status
from . import chat

POLL_SECONDS = 0.1
# The worker takes a question at once, unless it is answering another.
TURN_SECONDS = 0.5
# A worker may leave, for idleness, just as a question arrives.
ATTEMPTS = 3
LONGEST_LINE = 2**23


async def ask(store: Store, question: Question) -> AsyncGenerator[Piece | Done, None]:
    """Pieces, then Done. Closing the iterator hangs up, which stops the worker's answer."""
    for _ in range(ATTEMPTS):
        job = await asyncio.to_thread(chat.wake, store)
        if job.socket is None:
            yield Piece(kind="status", text="Starting the playground")
        if (socket := job.socket or await _socket_once_started(store, leaving=job.stopping)) is None:
            continue
        heard = False
        async with contextlib.aclosing(_exchange(socket, question)) as replies:
            async for reply in replies:
                if reply is None:
                    yield Piece(kind="status", text="Waiting for another answer to end")
                elif isinstance(reply, Refusal):
                    raise (InputError if reply.bad_input else TuneloftError)(reply.text)
                else:
                    heard = True
                    yield reply
                    if isinstance(reply, Done):
                        return
        await _until_gone(store, socket, may_be_idle=not heard)
    raise TuneloftError("The playground keeps closing before it answers. Ask again.")


async def _exchange(socket: str, question: Question) -> AsyncGenerator[Piece | Done | Refusal | None, None]:
    """The worker's lines until it hangs up. None says that the question is waiting for its turn."""
    with contextlib.suppress(ConnectionError, FileNotFoundError):
        reader, writer = await asyncio.open_unix_connection(socket, limit=LONGEST_LINE)
        try:
            writer.write(question.model_dump_json().encode() + b"\n")
            try:
                line = await asyncio.wait_for(reader.readline(), TURN_SECONDS)
            except TimeoutError:
                yield None
                line = await reader.readline()
            while line.endswith(b"\n"):
                yield REPLIES.validate_json(line)
                line = await reader.readline()
        finally:
            writer.transport.abort()


async def _socket_once_started(store: Store, leaving: bool) -> str | None:
    """None once a worker that was `leaving` has left, so that the next can be started."""
    while (job := await asyncio.to_thread(chat.look, store)) and job.active:
        if job.socket:
            return job.socket
        await asyncio.sleep(POLL_SECONDS)
    if job and not leaving:
        _explain_end(job.status, job.error)
    return None


async def _until_gone(store: Store, socket: str, may_be_idle: bool) -> None:
    """The worker hung up. Raises the reason, unless it left for idleness before it took the question."""
    while (job := await asyncio.to_thread(chat.look, store)) and job.socket == socket:
        await asyncio.sleep(POLL_SECONDS)
    if job and job.stopping:
        _explain_end(Status.stopped, None)
    if job and job.status in (Status.failed, Status.stopped):
        _explain_end(job.status, job.error)
    if not may_be_idle:
        raise TuneloftError("The playground's worker ended in the middle of the answer. Ask again.")


def _explain_end(status: Status, error: str | None) -> None:
    if status == Status.failed:
        raise TuneloftError(error)
    if status == Status.stopped:
        raise ConflictError("The playground was unloaded before it had answered. Ask again.")
