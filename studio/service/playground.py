"""The playground: one job that a question starts, and that gives its device to any other."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel
from sqlmodel import Session

from ..errors import ConflictError, DeviceBusyError, InputError, NotFoundError, TuneloftError
from ..protocol.chat import REPLIES, Chunk, Conversation, Done, Question, Refusal, fixed_text
from ..queue import devices, kinds, states
from ..store import adapters, history
from ..store.database import Store
from ..store.tables import Chat, Run, Status
from .runs import find_run

# After a run's id or name, for its model as it was before training.
BASE = ":base"
CHAT_ID = "playground"
POLL_SECONDS = 0.1
# The worker takes a question at once, unless it is answering another.
TURN_SECONDS = 0.5
# A worker may leave, for idleness, just as a question arrives.
ATTEMPTS = 3
LONGEST_LINE = 2**23


@dataclass(frozen=True)
class PlaygroundModel:
    id: str
    name: str
    base: str
    method: str | None
    # The run's system prompt, unless it was filled from columns. Then there is only the template.
    system: str | None
    system_template: str | None
    prompt_template: str | None
    created_at: datetime


def chat_models(store: Store) -> list[PlaygroundModel]:
    """The finished runs, newest first."""
    table = Run.metadata.tables["run"]
    query = table.select().with_only_columns(
        *(table.c[name] for name in ("id", "name", "method", "recipe", "created_at"))
    )
    with store.read() as session:
        finished = query.where(table.c.status == Status.finished).order_by(table.c.created_at.desc())
        return [
            PlaygroundModel(
                id=id,
                name=name,
                base=recipe.model,
                method=method,
                system=fixed_text(recipe.system),
                system_template=recipe.system,
                prompt_template=recipe.prompt,
                created_at=created_at,
            )
            for id, name, method, recipe, created_at in session.connection().execute(finished)
        ]


def find_model(store: Store, model: str) -> tuple[Run, bool]:
    """The run that a model name means, and whether it is wanted as it was trained."""
    with store.read() as session:
        try:
            run, tuned = find_run(session, model), True
        except NotFoundError:
            if not model.endswith(BASE):
                raise
            run, tuned = find_run(session, model.removesuffix(BASE)), False
    if run.status != Status.finished:
        raise ConflictError(f"{run.name} is {run.status}. Only a finished run can answer.")
    return run, tuned


def question_for(store: Store, model: str, conversation: Conversation) -> Question:
    run, tuned = find_model(store, model)
    settings = conversation.model_dump(include=set(Conversation.model_fields))
    return Question(source=adapters.result_folder(store, run), tuned=tuned, **settings)


def wake(store: Store) -> Chat:
    """The playground's job, queued if it was not at work. It is ready once it has a `socket`."""
    with store.write() as session:
        _check_device(session)
        chat = session.get(Chat, CHAT_ID) or Chat(id=CHAT_ID, status=Status.stopped)
        if not chat.active:
            history.forget(session, chat)
            states.enqueue(session, chat)
    return chat


def look(store: Store) -> Chat | None:
    """The playground's job, for a caller who is waiting for it or was cut off."""
    with store.read() as session:
        _check_device(session)
        return session.get(Chat, CHAT_ID)


def _check_device(session: Session) -> None:
    if rivals := devices.rivals_of_chat(states.active_jobs(session)):
        job = devices.describe(session, rivals[0])
        raise DeviceBusyError(
            f"The device is needed to {job.stage} {job.name}, so the playground has made way. "
            "Ask again when that has ended, or stop it."
        )


class PlaygroundState(BaseModel):
    state: Literal["unloaded", "starting", "ready", "busy"]
    message: str


def playground_state(store: Store) -> PlaygroundState:
    try:
        chat = look(store)
    except DeviceBusyError as error:
        return PlaygroundState(state="busy", message=str(error))
    if chat is None or not chat.active or chat.stopping:
        return PlaygroundState(state="unloaded", message="No model is loaded. The first message loads one.")
    if chat.socket is None:
        return PlaygroundState(state="starting", message="The playground is starting.")
    until = f"{kinds.IDLE_SECONDS // 60} minutes after its last answer, or until another job needs the device"
    return PlaygroundState(state="ready", message=f"The model stays loaded for {until}.")


def unload(store: Store) -> None:
    states.stop_if_active(store, Chat, CHAT_ID)


async def ask(store: Store, question: Question) -> AsyncGenerator[Chunk | Done, None]:
    """Chunks, then Done. Closing the iterator hangs up, which stops the worker's answer."""
    for _ in range(ATTEMPTS):
        job = await asyncio.to_thread(wake, store)
        if job.socket is None:
            yield Chunk(kind="status", text="Starting the playground")
        if (socket := job.socket or await _socket_once_started(store, leaving=job.stopping)) is None:
            continue
        heard = False
        async with contextlib.aclosing(_exchange(socket, question)) as replies:
            async for reply in replies:
                if reply is None:
                    yield Chunk(kind="status", text="Waiting for another answer to end")
                elif isinstance(reply, Refusal):
                    raise (InputError if reply.bad_input else TuneloftError)(reply.text)
                else:
                    heard = True
                    yield reply
                    if isinstance(reply, Done):
                        return
        await _until_gone(store, socket, may_be_idle=not heard)
    raise TuneloftError("The playground keeps closing before it answers. Ask again.")


async def _exchange(socket: str, question: Question) -> AsyncGenerator[Chunk | Done | Refusal | None, None]:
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
    while (job := await asyncio.to_thread(look, store)) and job.active:
        if job.socket:
            return job.socket
        await asyncio.sleep(POLL_SECONDS)
    if job and not leaving:
        _explain_end(job.status, job.error)
    return None


async def _until_gone(store: Store, socket: str, may_be_idle: bool) -> None:
    """The worker hung up. Raises the reason, unless it left for idleness before it took the question."""
    while (job := await asyncio.to_thread(look, store)) and job.socket == socket:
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
