"""/v1/chat/completions."""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from pydantic import Field, model_validator

from ....protocol.chat import (
    MAX_TOP_LOGPROBS,
    AnswerPart,
    Conversation,
    Logprobs,
    Question,
    ScoredToken,
    ToolCall,
)
from ....service import playground
from ...dependencies import TheStore
from .exchange import EVENT_STREAM, Document, Responder, finish_reason, text_in, token_text
from .requests import OpenAIRequest

router = APIRouter()


class CompletionRequest(Conversation, OpenAIRequest):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`. Set that to true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


@router.post("/chat/completions", responses={200: {"content": {EVENT_STREAM: {}}}})
async def complete(request: Request, store: TheStore, body: CompletionRequest) -> Response:
    question = await run_in_threadpool(playground.question_for, store, body.model, body)
    question.n, question.top_logprobs = body.n, body.top_logprobs if body.logprobs else None
    return await ChatResponder(body, question).respond(request, store)


class ChatResponder(Responder):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: CompletionRequest, question: Question) -> None:
        super().__init__(body, question)
        self._calls_sent: Counter[int] = Counter()

    def whole(self, index: int, parts: Sequence[AnswerPart]) -> Document:
        calls = [_call(part) for part in parts if isinstance(part, ToolCall)]
        extras = {"tool_calls": calls, "reasoning_content": text_in(parts, "reasoning")}
        message = {"role": "assistant", "content": text_in(parts) or (None if calls else ""), "refusal": None}
        logprobs = None if self.question.top_logprobs is None else _logprobs(parts)
        return _choice(index, parts, logprobs, message=message | _filled(extras))

    def opening(self) -> list[Document]:
        role = {"role": "assistant", "content": ""}
        return [_choice(index, [], None, delta=role) for index in range(self.question.choices)]

    def piece(self, part: AnswerPart) -> Document:
        delta = _filled({"content": text_in([part]), "reasoning_content": text_in([part], "reasoning")})
        if isinstance(part, ToolCall):
            delta["tool_calls"] = [{"index": self._calls_sent[part.choice], **_call(part)}]
            self._calls_sent[part.choice] += 1
        return _choice(
            part.choice, [part], _logprobs([part]) if part.kind == "logprobs" else None, delta=delta
        )


def _choice(
    index: int, parts: Sequence[AnswerPart], logprobs: Document | None, **content: Document
) -> Document:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason(parts)}


def _filled(fields: Document) -> Document:
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> Document:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _logprobs(parts: Sequence[AnswerPart]) -> Document:
    tokens = (token for part in parts if isinstance(part, Logprobs) for token in part.tokens)
    content = [_token(token) | {"top_logprobs": list(map(_token, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def _token(token: ScoredToken) -> Document:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": token.spelling}
