"""Answers one question with a run's own template, system prompt and stop tokens."""

import time
from collections import abc
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoConfig, AutoTokenizer

from ...data.examples.messages import BadRow, read_messages
from ...data.tokens.chat_template import ChatTemplate
from ...data.tokens.tokenizer import added_bos
from ...errors import InputError, TuneloftError
from ...models.bases import base_folder, doubt_about
from ...protocol.chat import Chunk, Done, Question, Reply, fixed_text
from ...protocol.manifest import Manifest
from ..model.inference import InferenceModel, Weights
from ..model.precision import DTYPES
from .generator import Generator, Sampling, stop_ids_of

# For a model whose config names no limit.
LONGEST_CONTEXT = 2**17


class ChatSession:
    def __init__(self) -> None:
        self._loaded = InferenceModel()

    def answer(self, question: Question) -> abc.Generator[Reply, None, None]:
        yield Chunk(kind="status", text="Reading the conversation")
        manifest, tokenizer = _read_result(question.source)
        is_whole = question.tuned and manifest.method == "full"
        folder = question.source if is_whole else base_folder(manifest, lambda *_: None)
        prompt, notes = _prompt_for(question, manifest, tokenizer)
        if not is_whole and (doubt := doubt_about(manifest.base)):
            notes.append(doubt)
        room = _room_after(prompt, folder, manifest)
        yield from (Chunk(kind="note", text=note) for note in notes)
        try:
            adapter = None if manifest.method == "full" else question.source
            yield from self._load(Weights.of(manifest, folder, adapter), adapter, manifest)
            yield Chunk(kind="status", text="Answering")
            limit = min(question.max_tokens or manifest.recipe.max_length, room)
            yield from self._write(question, manifest, tokenizer, prompt, limit)
        except torch.OutOfMemoryError:
            self._loaded.drop()
            raise TuneloftError(
                "The GPU ran out of memory. Shorten the conversation, or close other programs that use it."
            ) from None

    def _load(self, weights: Weights, adapter: Path | None, manifest: Manifest) -> Iterator[Chunk]:
        loaded = self._loaded
        if weights != loaded.weights:
            yield Chunk(kind="status", text=f"Loading {manifest.recipe.model}")
            if weights.folder == manifest.base.path and (doubt := doubt_about(manifest.base)):
                yield Chunk(kind="note", text=doubt)
            loaded.load(weights)
        if adapter not in (None, loaded.adapter):
            yield Chunk(kind="status", text="Putting the adapter on")
        try:
            # Added tokens get their first embeddings at random.
            torch.manual_seed(manifest.recipe.seed)
            loaded.fit(adapter, manifest.vocabulary_size)
        except Exception:
            # Half an adapter would spoil the answers of every run on this base.
            loaded.drop()
            raise

    def _write(
        self, question: Question, manifest: Manifest, tokenizer: Any, prompt: list[int], limit: int
    ) -> Iterator[Reply]:
        model, started = self._loaded.model, time.monotonic()
        stop_ids = stop_ids_of(model, manifest.stop_token_ids)
        notes: list[str] = []
        sampling = Sampling(question.temperature, question.top_p, question.top_k, question.seed)
        steps = Generator(model, DTYPES[manifest.plain_precision], stop_ids, notes.append).stream(
            [prompt], limit, sampling
        )
        text = StreamedText(
            tokenizer.backend_tokenizer,
            question.stop,
            # Some tokenizers drop a first space, which text that goes on from the prompt needs.
            before=[] if manifest.chat_template else prompt[-1:],
        )
        count, ended = 0, False
        with self._loaded.tuned(question.tuned), closing(steps):
            for step in steps:
                if notes:
                    yield Chunk(kind="note", text=notes.pop())
                count, ended = count + 1, step[0] in stop_ids
                if not ended and (piece := text.add(step[0])):
                    yield Chunk(kind="text", text=piece)
                if ended or text.stopped:
                    break
        if rest := text.rest():
            yield Chunk(kind="text", text=rest)
        reason: Literal["stop", "length"] = "stop" if ended or text.stopped else "length"
        seconds = time.monotonic() - started
        yield Done(finish_reason=reason, prompt_tokens=len(prompt), completion_tokens=count, seconds=seconds)


@lru_cache(maxsize=4)
def _read_result(source: Path) -> tuple[Manifest, Any]:
    manifest = Manifest.load(source)
    return manifest, AutoTokenizer.from_pretrained(
        source, trust_remote_code=manifest.recipe.trust_remote_code
    )


def _prompt_for(question: Question, manifest: Manifest, tokenizer: Any) -> tuple[list[int], list[str]]:
    """The ids that training would have given this conversation, and what its writer should know."""
    messages, notes = read_messages(question.messages), []
    if not manifest.chat_template:
        text = "".join(message["content"] for message in messages)
        notes.append("This model has no chat template, so it continues the messages as one text.")
        return added_bos(tokenizer) + tokenizer.encode(text, add_special_tokens=False), notes

    template = manifest.recipe.system
    if template and template.strip() and not question.has_system_message:
        if system := fixed_text(template):
            messages.insert(0, {"role": "system", "content": system})
        else:
            notes.append(
                f"This run was trained with a system prompt filled from columns: {template[:500]}\n"
                "Send one like it, or the answers may be worse than the verdict's."
            )
    try:
        chat = ChatTemplate(tokenizer)
        text = chat.render(chat.fit(messages), asking=True)
    except BadRow as refusal:
        raise InputError(f"{refusal} Change the messages.") from None
    if messages[0]["role"] == "system" and messages[0]["content"].strip() not in text:
        notes.append("This model's chat template leaves the system prompt out. Put it in the message.")
    return tokenizer.encode(text, add_special_tokens=False), notes


def _room_after(prompt: Sequence[int], folder: Path, manifest: Manifest) -> int:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=manifest.recipe.trust_remote_code)
    context: int = getattr(config.get_text_config(), "max_position_embeddings", None) or LONGEST_CONTEXT
    if not prompt:
        raise InputError("The messages are empty. Give the model some text to continue.")
    if len(prompt) >= context:
        raise InputError(
            f"The conversation has {len(prompt):,} tokens, and this model's context holds {context:,} with "
            "the answer. Shorten it, or start a new one."
        )
    return context - len(prompt)


class StreamedText:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """The text ends before the first of `stops`. Tokens `before` it are decoded too, but not sent."""
        self._tokenizer, self._stops, self._ids = tokenizer, stops, list(before)
        self._stream = DecodeStream(skip_special_tokens=False)
        self._text = self._stream.step(tokenizer, self._ids) or ""
        self._sent = len(self._text)
        self.stopped = False

    def add(self, token: int) -> str:
        self._ids.append(token)
        try:
            self._text += self._stream.step(self._tokenizer, token) or ""
        except Exception:  # It has no narrower type. A stray byte has spoilt a character already decoded.
            self._stream = DecodeStream(skip_special_tokens=False)
            self._text = self._stream.step(self._tokenizer, self._ids) or ""
        return self._send(hold_back=True)

    def rest(self) -> str:
        """What was held back, once no token will follow. The stream would keep half a character for ever."""
        self._text = self._tokenizer.decode(self._ids, skip_special_tokens=False)
        return self._send(hold_back=False)

    def _send(self, hold_back: bool) -> str:
        fresh = self._text[self._sent :]
        ends = [fresh.index(stop) for stop in self._stops if stop in fresh]
        self.stopped |= bool(ends)
        if hold_back and not ends:
            ends = [
                at for at in range(len(fresh)) if any(stop.startswith(fresh[at:]) for stop in self._stops)
            ]
        piece = fresh[: min(ends, default=None)]
        self._sent += len(piece)
        return piece
