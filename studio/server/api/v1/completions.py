"""/v1/completions: text that goes on from text, and with `echo` the scores of a text that is given."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from ....protocol.chat import (
    MAX_PROMPTS,
    MAX_TOP_LOGPROBS,
    AnswerPart,
    Logprobs,
    PromptText,
    SamplingSettings,
    ScoredToken,
    TextQuestion,
    TokenId,
)
from ....service import playground
from ...dependencies import TheStore
from .exchange import EVENT_STREAM, Document, Responder, finish_reason, text_in, token_text
from .requests import OpenAIRequest

router = APIRouter()


class TextCompletionRequest(SamplingSettings, OpenAIRequest):
    prompt: PromptText | list[TokenId] | list[PromptText] | list[list[TokenId]]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _has_a_known_form(cls, prompt: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError(
                "Send a text in valid Unicode, a list of token ids, or a list of either"
            ) from None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if (count := self.n * len(self.prompts)) > MAX_PROMPTS:
            raise ValueError(f"That is {count:,} answers, and the limit is {MAX_PROMPTS}. Send fewer at once")
        return self


@router.post("/completions", responses={200: {"content": {EVENT_STREAM: {}}}})
async def complete_text(request: Request, store: TheStore, body: TextCompletionRequest) -> Response:
    address = await run_in_threadpool(playground.address_of, store, body.model)
    settings = body.model_dump(include={*SamplingSettings.model_fields, "n", "echo"})
    asked = {"prompts": body.prompts, "top_logprobs": body.logprobs}
    question = TextQuestion.model_validate(dict(address) | settings | asked)
    return await TextResponder(body, question).respond(request, store)


class TextResponder(Responder):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: TextCompletionRequest, question: TextQuestion) -> None:
        super().__init__(body, question)
        # For each choice, the characters of the tokens that were scored so far.
        self._offsets: Counter[int] = Counter()

    def whole(self, index: int, parts: Sequence[AnswerPart]) -> Document:
        tokens = [token for part in parts if isinstance(part, Logprobs) for token in part.tokens]
        logprobs = self._logprobs(index, tokens) if tokens else None
        return {
            "index": index,
            "text": text_in(parts),
            "logprobs": logprobs,
            "finish_reason": finish_reason(parts),
        }

    def piece(self, part: AnswerPart) -> Document:
        return self.whole(part.choice, [part])

    def _logprobs(self, index: int, tokens: list[ScoredToken]) -> Document:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # In UTF-8, every other byte begins a character.
            self._offsets[index] += sum(not 0x80 <= byte < 0xC0 for byte in token.spelling)
        return {
            "tokens": list(map(token_text, tokens)),
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_likeliest, tokens)),
            "text_offset": offsets,
        }


def _likeliest(token: ScoredToken) -> dict[str, float | None] | None:
    """The token itself is always among them."""
    return None if token.logprob is None else {token_text(one): one.logprob for one in (*token.top, token)}
