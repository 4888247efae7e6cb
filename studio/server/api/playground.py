"""Questions to a finished run: the page's own stream, which says what it waits for, and OpenAI's protocol."""

import asyncio
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, model_validator

from ...errors import ConflictError, InputError, TuneloftError
from ...protocol.chat import Chunk, Conversation, Done, Question, Refusal
from ...recipe.schema import Name
from ...service import playground
from ...store.database import Store
from ..dependencies import TheStore
from ..failures import openai_error, status_of
from ..streams import UNBUFFERED

router = APIRouter()

JSON_LINES = "application/x-ndjson"
v1 = APIRouter(prefix="/v1")

Replies = AsyncGenerator[Chunk | Done, None]
Result = TypeVar("Result")
# Parameters that would change the answer, and the values with which they do not. Others are ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
}


class ChatRequest(Conversation):
    model: Name


@router.post("/chat", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
def ask(store: TheStore, body: ChatRequest) -> Response:
    question = playground.question_for(store, body.model, body)
    # Before the stream begins, a busy device can still be an error status.
    playground.look(store)
    return StreamingResponse(_lines(store, question), media_type=JSON_LINES, headers=UNBUFFERED)


async def _lines(store: Store, question: Question) -> AsyncIterator[str]:
    try:
        async with aclosing(playground.ask(store, question)) as replies:
            async for reply in replies:
                yield reply.model_dump_json() + "\n"
    except TuneloftError as error:
        yield Refusal(text=str(error), bad_input=isinstance(error, InputError)).model_dump_json() + "\n"


@router.get("/playground")
def playground_state(store: TheStore) -> playground.PlaygroundState:
    return playground.playground_state(store)


@router.delete("/playground", status_code=204)
def unload(store: TheStore) -> None:
    playground.unload(store)


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(Conversation):
    model: Name
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_clients_send_it(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        values = {name: value for name, value in sent.items() if value is not None}
        for name, harmless in UNSUPPORTED.items():
            if name in values and values[name] not in harmless:
                raise ValueError(f"Tuneloft does not support `{name}`. Leave it out")
        return {**values, "stop": [values["stop"]]} if isinstance(values.get("stop"), str) else values

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class ListedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tuneloft"


@v1.get("/models")
def list_models(store: TheStore) -> dict[str, Any]:
    """Each run by its id, and by its name too where that means one run."""
    runs = playground.chat_models(store)
    names = Counter(run.name for run in runs)
    models = [
        ListedModel(id=name, created=int(run.created_at.timestamp()))
        for run in runs
        for name in ([run.name, run.id] if names[run.name] == 1 else [run.id])
    ]
    return {"object": "list", "data": models}


@v1.get("/models/{model:path}")
def get_model(store: TheStore, model: str) -> ListedModel:
    run, _ = playground.find_model(store, model)
    return ListedModel(id=model, created=int(run.created_at.timestamp()))


@v1.post("/chat/completions", responses={200: {"content": {"text/event-stream": {}}}})
async def complete(request: Request, store: TheStore, body: CompletionRequest) -> Response:
    question = await run_in_threadpool(playground.question_for, store, body.model, body)
    replies = playground.ask(store, question)
    # Held back until the answer begins, so that a refusal still gets its status.
    notes, first = await _while_connected(request, _beginning(replies))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": body.model}
    extra = {"notes": notes} if notes else {}
    if body.stream:
        head["object"] = "chat.completion.chunk"
        events = _events(head, extra, first, replies, body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream", headers=UNBUFFERED)
    text, done = await _while_connected(request, _whole(first, replies))
    choice = _choice(done.finish_reason, message={"role": "assistant", "content": text})
    return JSONResponse({**head, "object": "chat.completion", **choice, "usage": _usage(done), **extra})


async def _while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Nothing cancels a route whose client has gone, and the worker would answer to the end."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ConflictError("The client went away.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _beginning(replies: Replies) -> tuple[list[str], Chunk | Done]:
    notes = []
    while isinstance(reply := await anext(replies), Chunk) and reply.kind != "text":
        if reply.kind == "note":
            notes.append(reply.text)
    return notes, reply


async def _whole(reply: Chunk | Done, replies: Replies) -> tuple[str, Done]:
    texts = []
    async with aclosing(replies):
        while isinstance(reply, Chunk):
            texts.append(reply.text)
            reply = await anext(replies)
    return "".join(texts), reply


async def _events(
    head: dict[str, Any], extra: dict[str, Any], reply: Chunk | Done, replies: Replies, with_usage: bool
) -> AsyncIterator[str]:
    try:
        async with aclosing(replies):
            yield _event({**head, **_choice(None, delta={"role": "assistant", "content": ""}), **extra})
            while isinstance(reply, Chunk):
                yield _event({**head, **_choice(None, delta={"content": reply.text})})
                reply = await anext(replies)
    except TuneloftError as error:
        yield _event(openai_error(status_of(error), str(error)))
        return
    yield _event({**head, **_choice(reply.finish_reason, delta={})})
    if with_usage:
        yield _event({**head, "choices": [], "usage": _usage(reply)})
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _choice(finish_reason: str | None, **content: dict[str, str]) -> dict[str, Any]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}


def _usage(done: Done) -> dict[str, int]:
    counts = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.completion_tokens}
    return {**counts, "total_tokens": sum(counts.values())}
