"""The playground's worker: one job that is started by a question, and that gives its card to any other."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel
from sqlmodel import Session

from ..chat_protocol import Conversation, Question, fixed_text
from ..errors import ConflictError, DeviceBusyError, NotFoundError
from ..store import adapters, history
from ..store.database import Store
from ..store.tables import Chat, Run, Status
from . import cards, states
from .runs import find_run

# After a run's id or name, for its model as it was before training.
BASE = ":base"
IDLE_SECONDS = 600
CHAT_ID = "playground"


@dataclass(frozen=True)
class ChatModel:
    id: str
    name: str
    base: str
    method: str | None
    # The run's system prompt, unless it was filled from columns. Then there is only the template.
    system: str | None
    system_template: str | None
    prompt_template: str | None
    created_at: datetime


def chat_models(store: Store) -> list[ChatModel]:
    """The finished runs, newest first."""
    table = Run.metadata.tables["run"]
    query = table.select().with_only_columns(
        *(table.c[name] for name in ("id", "name", "method", "recipe", "created_at"))
    )
    with store.read() as session:
        finished = query.where(table.c.status == Status.finished).order_by(table.c.created_at.desc())
        return [
            ChatModel(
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
    if rivals := cards.rivals_of_chat(states.active_jobs(session)):
        job = cards.describe(session, rivals[0])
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
    until = f"{IDLE_SECONDS // 60} minutes after its last answer, or until another job needs the device"
    return PlaygroundState(state="ready", message=f"The model stays loaded for {until}.")


def unload(store: Store) -> None:
    with store.write() as session:
        if (chat := session.get(Chat, CHAT_ID)) and chat.active:
            states.request_stop(session, chat)
