"""Puts a question to the playground, and sends its replies on as one document or as a stream of events."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, TypeVar

from fastapi import HTTPException, Request
from fastapi.responses import Response, StreamingResponse

from ....errors import ConflictError, TuneloftError
from ....protocol.chat import AnswerPart, AnyQuestion, Chunk, Done, ScoredToken, UntrainedModel
from ....service import playground
from ....store.database import Store
from ...failures import openai_error, status_of
from ...streams import UNBUFFERED
from .requests import OpenAIRequest

Replies = AsyncGenerator[AnswerPart, None]
Result = TypeVar("Result")
Document = dict[str, Any]
EVENT_STREAM = "text/event-stream"


class Responder(ABC):
    """One request's answers. A subclass says how its kind of completion words a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIRequest, question: AnyQuestion) -> None:
        self._body, self.question = body, question
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._notes, self._notes_told = dict.fromkeys(body.notes), 0
        self._endings: list[Done] = []

    @abstractmethod
    def whole(self, index: int, parts: Sequence[AnswerPart]) -> Document:
        """A choice, from all its parts."""

    @abstractmethod
    def piece(self, part: AnswerPart) -> Document:
        """A choice in a stream, from its next part."""

    def opening(self) -> list[Document]:
        return []

    async def respond(self, request: Request, store: Store) -> Response:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if isinstance(self.question.source, UntrainedModel) and key == store.home.chat_key():
            raise HTTPException(
                403,
                "The chat key opens only runs, so that it cannot download models or read folders. "
                "Use the access token, which `tuneloft token` prints.",
            )
        parts = self._models_own(playground.ask(store, self.question))
        # Held back until the answer begins, so that a refusal still gets its status.
        first = await _while_connected(request, anext(parts))
        if self._body.stream:
            return StreamingResponse(self._events(first, parts), media_type=EVENT_STREAM, headers=UNBUFFERED)
        choices = await _while_connected(request, self._gathered(first, parts))
        document = self._document(self.whole_object, choices) | {"usage": self._usage()}
        return Response(json.dumps(document), media_type="application/json")

    async def _models_own(self, replies: Replies) -> Replies:
        async with aclosing(replies):
            async for reply in replies:
                if isinstance(reply, Done):
                    self._endings.append(reply)
                if isinstance(reply, Chunk) and reply.kind == "note":
                    self._notes[reply.text] = None
                elif reply.kind != "status":
                    yield reply

    async def _gathered(self, first: AnswerPart, rest: Replies) -> list[Document]:
        parts = defaultdict(list, {first.choice: [first]})
        async with aclosing(rest):
            async for part in rest:
                parts[part.choice].append(part)
        return [self.whole(index, parts[index]) for index in sorted(parts)]

    async def _events(self, first: AnswerPart, rest: Replies) -> AsyncIterator[str]:
        try:
            async with aclosing(rest):
                for choice in (*self.opening(), self.piece(first)):
                    yield _event(self._document(self.chunk_object, [choice]))
                async for part in rest:
                    yield _event(self._document(self.chunk_object, [self.piece(part)]))
        except TuneloftError as error:
            yield _event(openai_error(status_of(error), str(error)))
            return
        if self._body.stream_options.include_usage:
            yield _event(self._document(self.chunk_object, []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _document(self, kind: str, choices: list[Document]) -> Document:
        """With the notes that no earlier one had."""
        document = {**self._head, "object": kind, "model": self._body.model, "choices": choices}
        notes, self._notes_told = list(self._notes)[self._notes_told :], len(self._notes)
        return document | {"notes": notes} if notes else document

    def _usage(self) -> dict[str, int]:
        """A prompt counts once, however many answers it gets."""
        read = sum(done.prompt_tokens for done in self._endings if done.choice % self.question.n == 0)
        written = sum(done.completion_tokens for done in self._endings)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def text_in(parts: Sequence[AnswerPart], kind: str = "text") -> str:
    return "".join(part.text for part in parts if isinstance(part, Chunk) and part.kind == kind)


def finish_reason(parts: Sequence[AnswerPart]) -> str | None:
    return next((part.finish_reason for part in parts if isinstance(part, Done)), None)


def token_text(token: ScoredToken) -> str:
    """Part of a character is spelt as OpenAI does, so that no two tokens look alike."""
    try:
        return bytes(token.spelling).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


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


def _event(data: Document) -> str:
    return f"data: {json.dumps(data)}\n\n"
