"""The playground's routes: its own stream, which says what it waits for, and what to ask a run."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter
from fastapi.responses import Response, StreamingResponse

from ...data.images.decoding import media_type
from ...errors import TuneloftError
from ...protocol.chat import Conversation, PromptText, Question, Refusal
from ...recipe.schema import Name
from ...service import playground, starters
from ...store.database import Store
from ..dependencies import TheStore
from ..streams import UNBUFFERED

router = APIRouter()

JSON_LINES = "application/x-ndjson"


class ChatRequest(Conversation):
    model: Name


@router.post("/chat", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
def ask(store: TheStore, body: ChatRequest) -> Response:
    question = playground.question_for(store, body.model, body)
    # Before the stream begins, a busy device can still be an error status.
    playground.look(store, question.weight_bytes)
    return StreamingResponse(_lines(store, question), media_type=JSON_LINES, headers=UNBUFFERED)


async def _lines(store: Store, question: Question) -> AsyncIterator[str]:
    try:
        async with aclosing(playground.ask(store, question)) as replies:
            async for reply in replies:
                yield reply.model_dump_json() + "\n"
    except TuneloftError as error:
        yield Refusal.of(error).model_dump_json() + "\n"


@router.get("/playground")
def playground_state(store: TheStore) -> playground.PlaygroundState:
    return playground.playground_state(store)


@router.delete("/playground", status_code=204)
def unload(store: TheStore) -> None:
    playground.unload(store)


@router.get("/runs/{id}/starters")
def get_starters(store: TheStore, id: str) -> starters.Starters:
    return starters.starters_of(store, id)


@router.get("/runs/{id}/starters/images/{image}", response_class=Response)
def get_starter_image(store: TheStore, id: str, image: str) -> Response:
    content = starters.starter_image(store, id, image)
    return Response(content, media_type=media_type(content))


@router.post("/runs/{id}/prompt")
def fill_prompt(store: TheStore, id: str, values: dict[str, PromptText]) -> starters.FilledPrompt:
    return starters.fill_prompt(store, id, values)
