"""The playground's routes: the page's own stream, which also says what it is waiting for."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter
from fastapi.responses import Response, StreamingResponse

from ..chat_protocol import Conversation, Question, Refusal
from ..errors import InputError, TuneloftError
from ..jobs import chat, chat_client
from ..recipe import Name
from ..store.database import Store
from .dependencies import TheStore
from .downloads import UNBUFFERED

router = APIRouter()

JSON_LINES = "application/x-ndjson"


class ChatRequest(Conversation):
    model: Name


@router.post("/chat", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
def ask(store: TheStore, body: ChatRequest) -> Response:
    question = chat.question_for(store, body.model, body)
    # Before the stream begins, a busy device can still be an error status.
    chat.look(store)
    return StreamingResponse(_lines(store, question), media_type=JSON_LINES, headers=UNBUFFERED)


async def _lines(store: Store, question: Question) -> AsyncIterator[str]:
    try:
        async with aclosing(chat_client.ask(store, question)) as replies:
            async for reply in replies:
                yield reply.model_dump_json() + "\n"
    except TuneloftError as error:
        yield Refusal(text=str(error), bad_input=isinstance(error, InputError)).model_dump_json() + "\n"


@router.get("/playground")
def playground_state(store: TheStore) -> chat.PlaygroundState:
    return chat.playground_state(store)


@router.delete("/playground", status_code=204)
def unload(store: TheStore) -> None:
    chat.unload(store)
