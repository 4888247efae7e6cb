"""The playground: one job that a question starts, and that gives its device to any other.

While another job has the device, a small model answers beside it, on the CPU.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import datetime
from math import ceil, inf
from typing import Literal

from pydantic import BaseModel
from sqlmodel import Session

from ..errors import ConflictError, DeviceBusyError, InputError, NotFoundError, TuneloftError
from ..protocol.chat import (
    MOST_BYTES_BESIDE,
    REPLIES,
    Addressed,
    AnswerPart,
    AnyQuestion,
    Chunk,
    Conversation,
    Done,
    Question,
    Refusal,
    Reply,
    UntrainedModel,
    fixed_text,
)
from ..protocol.job_folder import JobFolder
from ..queue import devices, kinds, states
from ..store import adapters, history
from ..store.database import Store
from ..store.tables import Chat, Job, Run, Status
from .datasets import existing_path
from .runs import find_run

# After a run's id or name, for its model as it was before training.
BASE = ":base"
# Before a Hub id or a folder, for a model that has no run.
UNTRAINED = "base:"
_AT_STEP = re.compile(r"(.+)@([0-9]{1,12})", re.DOTALL)
BESIDE = "chat_beside"
CHAT_ID = "playground"
POLL_SECONDS = 0.1
# The worker takes a question at once, unless it is loading a model.
TURN_SECONDS = 0.5
# A worker may leave, for idleness, just as a question arrives.
ATTEMPTS = 3
# A long prompt's scores are one line.
LONGEST_LINE = 2**28
# The sockets of this process's questions that are being answered.
_IN_USE: list[str] = []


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
    is_finished: bool = True
    # The steps of the checkpoints that it has now.
    checkpoints: tuple[int, ...] = ()


def chat_models(store: Store, unfinished_too: bool = False) -> list[PlaygroundModel]:
    """The finished runs, newest first. Of the others, only those with a checkpoint can answer."""
    table = Run.metadata.tables["run"]
    columns = (table.c[name] for name in ("id", "name", "method", "recipe", "created_at", "status"))
    query = table.select().with_only_columns(*columns).order_by(table.c.created_at.desc())
    with store.read() as session:
        models = [
            PlaygroundModel(
                id=id,
                name=name,
                base=recipe.model,
                method=method,
                system=fixed_text(recipe.system),
                system_template=recipe.system,
                prompt_template=recipe.prompt,
                created_at=created_at,
                is_finished=status == Status.finished,
                checkpoints=tuple(JobFolder(store.home.jobs / id).kept_steps()),
            )
            for id, name, method, recipe, created_at, status in session.connection().execute(query)
        ]
    return [model for model in models if model.is_finished or (unfinished_too and model.checkpoints)]


def find_model(store: Store, model: str) -> tuple[Run, bool]:
    """The run that a model name means, and whether it is wanted as it was trained."""
    run, _, tuned = _find_weights(store, model)
    return run, tuned


def _find_weights(store: Store, model: str) -> tuple[Run, int | None, bool]:
    """With the checkpoint's step, or None for the result. A run's own name may look like any of the forms."""
    name, step, tuned = model, None, True
    with store.read() as session:
        while True:
            try:
                run = find_run(session, name)
                break
            except NotFoundError:
                if tuned and step is None and name.endswith(BASE):
                    name, tuned = name.removesuffix(BASE), False
                elif step is None and (at_step := _AT_STEP.fullmatch(name)):
                    name, step = at_step[1], int(at_step[2])
                else:
                    raise
    steps = store.folder(run).kept_steps()
    if step is None and run.status != Status.finished:
        if tuned or not steps:
            how = f"Ask {run.name}@{steps[-1]} for its newest checkpoint" if steps else "It has no checkpoint"
            raise ConflictError(
                f"{run.name} is {run.status}. Only a finished run has a result. {how}. "
                f"{UNTRAINED}{run.model} is the model that it starts from."
            )
        step = steps[-1]
    adapters.check_has_weights(store, run, step)
    return run, step, tuned


def address_of(store: Store, model: str) -> Addressed:
    try:
        run, step, tuned = _find_weights(store, model)
    except NotFoundError:
        if not model.startswith(UNTRAINED):
            raise
        if not (name := model.removeprefix(UNTRAINED).strip()):
            raise InputError(f"Name a Hub id or a folder after {UNTRAINED}") from None
        return Addressed(source=UntrainedModel(name=str(existing_path(name) or name)), tuned=False)
    size = run.prepared.model.weight_bytes if run.prepared else 0
    return Addressed(source=adapters.weights_folder(store, run, step), tuned=tuned, weight_bytes=size)


def question_for(store: Store, model: str, conversation: Conversation) -> Question:
    settings = conversation.model_dump(include=set(Conversation.model_fields))
    return Question(**dict(address_of(store, model)), **settings)


def wake(store: Store, weight_bytes: float = inf) -> Chat:
    """The playground's job, queued if it was not at work. It is ready once it has a `socket`."""
    is_large = weight_bytes > MOST_BYTES_BESIDE
    with store.write() as session:
        if (rival := _rival(session)) and is_large:
            raise _busy(session, rival)
        chat = session.get(Chat, CHAT_ID) or Chat(id=CHAT_ID, status=Status.stopped)
        if chat.active and _is_misplaced(chat, rival, is_large):
            states.request_stop(session, chat)
        if not chat.active:
            history.forget(session, chat)
            chat.stage = BESIDE if rival else "chat"
            states.enqueue(session, chat)
    return chat


def _is_misplaced(chat: Chat, rival: Job | None, is_large: bool) -> bool:
    """One that stood aside goes back to the device once that cuts nobody off, or a model needs it."""
    if chat.stage != BESIDE:
        return rival is not None
    return rival is None and (is_large or chat.socket not in (None, *_IN_USE))


def look(store: Store, weight_bytes: float = inf) -> Chat | None:
    """The playground's job, unless a model of this size cannot have it now."""
    with store.read() as session:
        if weight_bytes > MOST_BYTES_BESIDE and (rival := _rival(session)):
            raise _busy(session, rival)
        return session.get(Chat, CHAT_ID)


def _rival(session: Session) -> Job | None:
    return next(iter(devices.rivals_of_chat(states.active_jobs(session))), None)


def _needed_by(session: Session, rival: Job) -> str:
    job = devices.describe(session, rival)
    return f"The device is needed to {job.stage} {job.name}."


def _busy(
    session: Session, rival: Job, why: str = "This model is too large to answer beside it."
) -> DeviceBusyError:
    error = DeviceBusyError(f"{_needed_by(session, rival)} {why} Ask again when that has ended, or stop it.")
    if isinstance(rival, Run) and rival.seconds_left:
        error.retry_after = ceil(rival.seconds_left)
    return error


class PlaygroundState(BaseModel):
    state: Literal["unloaded", "starting", "ready", "busy"]
    message: str


def playground_state(store: Store) -> PlaygroundState:
    with store.read() as session:
        chat = session.get(Chat, CHAT_ID)
        if rival := _rival(session):
            meanwhile = "Meanwhile, models of up to about 2 billion weights answer on the CPU."
            return PlaygroundState(state="busy", message=f"{_needed_by(session, rival)} {meanwhile}")
    if chat is None or not chat.active or chat.stopping:
        return PlaygroundState(state="unloaded", message="No model is loaded. The first message loads one.")
    if chat.socket is None:
        return PlaygroundState(state="starting", message="The playground is starting.")
    until = f"{kinds.IDLE_SECONDS // 60} minutes after its last answer, or until another job needs the device"
    return PlaygroundState(state="ready", message=f"The model stays loaded for {until}.")


def unload(store: Store) -> None:
    states.stop_if_active(store, Chat, CHAT_ID)


async def ask(store: Store, question: AnyQuestion) -> AsyncGenerator[AnswerPart, None]:
    """The last is a Done, of which each choice has one. Closing the iterator stops the worker's answer."""
    for _ in range(ATTEMPTS):
        job = await asyncio.to_thread(wake, store, question.weight_bytes)
        if job.socket is None:
            yield Chunk(kind="status", text="Starting the playground")
        if (socket := job.socket or await _socket_once_started(store, leaving=job.stopping)) is None:
            continue
        has_begun, unfinished = False, question.choices
        async with contextlib.aclosing(_exchange(socket, question)) as replies:
            async for reply in replies:
                if reply is None:
                    yield Chunk(kind="status", text="Waiting for the playground, which is busy")
                elif isinstance(reply, Refusal):
                    raise await asyncio.to_thread(_error_of, store, reply)
                else:
                    has_begun |= reply.kind not in ("status", "note")
                    yield reply
                    if not (unfinished := unfinished - isinstance(reply, Done)):
                        return
        await _until_gone(store, socket, has_begun)
    raise TuneloftError("The playground keeps closing before it answers. Ask again.")


def _error_of(store: Store, refusal: Refusal) -> TuneloftError:
    if not refusal.needs_device:
        return refusal.error
    with store.read() as session:
        if rival := _rival(session):
            return _busy(session, rival, refusal.text)
    # So that the next question finds a worker on the device.
    unload(store)
    return DeviceBusyError("The device has only just become free. Ask again.")


async def _exchange(socket: str, question: AnyQuestion) -> AsyncGenerator[Reply | None, None]:
    """The worker's lines until it hangs up. None says that the question is waiting for its turn."""
    with contextlib.suppress(ConnectionError, FileNotFoundError):
        reader, writer = await asyncio.open_unix_connection(socket, limit=LONGEST_LINE)
        _IN_USE.append(socket)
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
            _IN_USE.remove(socket)
            writer.transport.abort()


async def _socket_once_started(store: Store, leaving: bool) -> str | None:
    """None once a worker that was `leaving`, or had to make way, has left. The next can then start."""
    while (job := await asyncio.to_thread(look, store, 0)) and job.active:
        if job.socket:
            return job.socket
        # Another caller has started the next one already.
        leaving &= job.stopping
        await asyncio.sleep(POLL_SECONDS)
    if job and not leaving:
        await asyncio.to_thread(_explain_end, store, job, False)
    return None


async def _until_gone(store: Store, socket: str, has_begun: bool) -> None:
    """The worker hung up. Raises the reason, unless the question can simply be put to the next."""
    while (job := await asyncio.to_thread(look, store, 0)) and job.socket == socket:
        await asyncio.sleep(POLL_SECONDS)
    if job:
        await asyncio.to_thread(_explain_end, store, job, has_begun)
    if has_begun:
        raise TuneloftError("The playground's worker ended in the middle of the answer. Ask again.")


def _explain_end(store: Store, job: Chat, has_begun: bool) -> None:
    if job.status == Status.failed:
        raise TuneloftError(job.error)
    if not (job.stopping or job.status == Status.stopped):
        return
    with store.read() as session:
        if job.stage == BESIDE or not (rival := _rival(session)):
            raise ConflictError("The playground was unloaded before it had answered. Ask again.")
        if has_begun:
            error = DeviceBusyError(f"{_needed_by(session, rival)} The answer was cut off. Ask again.")
            error.retry_after = 1
            raise error
