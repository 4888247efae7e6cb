"""One of a question's answers: its request to the generator, and the replies that its tokens make."""

import time
from collections.abc import Iterator, Sequence

from ....protocol.chat import (
    AnswerPart,
    AnyQuestion,
    Chunk,
    Done,
    FinishReason,
    Logprobs,
    ScoredToken,
    TextQuestion,
)
from ..requests import GenerationRequest, Sampling, TokenEvent, TokenScore
from .prompts import PreparedPrompt
from .reading import ReplyReader
from .served import ServedModel
from .streamed_text import StreamedText

# JSON has no infinity, and this is what OpenAI sends in its place.
LOWEST_LOGPROB = -9999.0


class ChoiceWriter:
    def __init__(self, index: int, question: AnyQuestion, prompt: PreparedPrompt, model: ServedModel) -> None:
        self._index, self._prompt, self._model = index, prompt, model
        self._is_text = isinstance(question, TextQuestion)
        self._echoes = isinstance(question, TextQuestion) and question.echo
        seed = None if question.seed is None else question.seed + index % question.n
        penalties = question.presence_penalty, question.frequency_penalty, question.logit_bias
        self._matcher = prompt.matcher.deep_copy() if prompt.matcher else None
        self.request = GenerationRequest(
            prompt.ids,
            prompt.max_tokens,
            Sampling(question.temperature, question.top_p, question.top_k, seed, *penalties),
            stop_ids=model.stop_ids,
            constraint=self._matcher,
            top_logprobs=question.top_logprobs,
            score_prompt=self._echoes and question.top_logprobs is not None,
            adapter=question.tuned,
            images=prompt.images,
        )
        self._text = StreamedText(
            model.tokenizer.backend_tokenizer,
            question.stop,
            # Some tokenizers drop a first space, which text that goes on from the prompt needs.
            before=prompt.ids[-1:] if prompt.continues else [],
        )
        form = None if prompt.continues else model.form
        self._reader = ReplyReader(form, prompt.text, prompt.offer) if form else None
        self._count, self._started = 0, time.monotonic()
        self.has_ended = False

    def take(self, event: TokenEvent) -> list[AnswerPart]:
        parts = [] if self.has_ended else list(self._parts(event))
        for part in parts:
            part.choice = self._index
        return parts

    def _parts(self, event: TokenEvent) -> Iterator[AnswerPart]:
        if self._echoes and not self._count:
            yield Chunk(kind="text", text=self._prompt.text)
            if self.request.score_prompt:
                yield self._scored(self._prompt.ids, [None, *(event.prompt_scores or ())])
        piece, is_stop = "", event.finish == "stop"
        if event.token is not None:
            self._count += 1
            piece = "" if is_stop else self._text.add(event.token)
            # Whoever scores a prompt takes the last entry for the written token, even if that is a stop.
            if event.score and (self._is_text or not is_stop):
                yield self._scored([event.token], [event.score])
        self.has_ended = bool(event.finish) or self._text.stopped
        if self.has_ended:
            piece += self._text.rest()
        if self._reader:
            yield from self._reader.add(piece, is_last=self.has_ended)
        elif piece:
            yield Chunk(kind="text", text=piece)
        if self.has_ended:
            yield from self._ending(is_stop)

    def _ending(self, is_stop: bool) -> Iterator[AnswerPart]:
        reason: FinishReason = "length"
        if is_stop or self._text.stopped:
            reason = "tool_calls" if self._reader and self._reader.called else "stop"
        if self._matcher and self._matcher.is_error():
            text = "The schema proved too complex to follow, so the answer ends early. Simplify it."
            yield Chunk(kind="note", text=text)
        yield Done(
            finish_reason=reason,
            prompt_tokens=len(self._prompt.ids),
            completion_tokens=self._count,
            seconds=time.monotonic() - self._started,
        )

    def _scored(self, ids: Sequence[int], scores: Sequence[TokenScore | None]) -> Logprobs:
        tokens = []
        for id, score in zip(ids, scores, strict=True):
            tokens.append(token := self._token(id, score.logprob if score else None))
            token.top = [self._token(*likely) for likely in score.top] if score else []
        return Logprobs(tokens=tokens)

    def _token(self, id: int, logprob: float | None) -> ScoredToken:
        vocabulary = self._model.vocabulary
        # A model's head may have more rows than its tokenizer has tokens.
        spelling = vocabulary.decode_bytes([id]) if id < vocabulary.vocab_size else b""
        return ScoredToken(spelling=list(spelling), logprob=logprob and max(LOWEST_LOGPROB, logprob))
