"""Examples become sequences of token ids with a loss mask: the one place where Tuneloft tokenises."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from pkgutil import resolve_name
from typing import Any

from ...tasks import TASKS, TaskName
from ..audit.report import FindingKind
from ..examples.mapper import Example
from ..examples.messages import BadRow, Message, as_context, is_answer
from ..images.marks import ImageSpan, images_of
from .chat_template import ChatTemplate, Turn
from .codec import Codec, is_long
from .pieces import Part, is_in, pieces_of
from .tokenizer import added_bos

# The finding for each part that a template does not print as it was given. The row is still trained.
_LOSSES: dict[Part, tuple[FindingKind, str]] = {
    "tools": ("tools_left_out", "Its list of tools is left out, wholly or in part."),
    "aside": ("text_left_out", "The text beside a tool call is left out, or changed."),
    "call": ("text_left_out", "A tool call's arguments are changed."),
    "assistant": ("text_left_out", "Part of an answer is left out, or changed."),
    "user": ("text_left_out", "Part of a user turn is left out, or changed."),
    "system": ("text_left_out", "Part of a system prompt is left out, or changed."),
    "tool": ("text_left_out", "Part of a tool's result is left out, or changed."),
    "reasoning": ("reasoning_dropped", "Its reasoning is left out."),
    "context_reasoning": ("context_reasoning", "The reasoning of a turn that is not trained is left out."),
}


@dataclass(slots=True)
class TokenSequence:
    ids: list[int]
    # A byte for each token: 1 where it is trained.
    mask: bytes
    # The part of the example that this sequence holds.
    example: dict[str, Any]
    # Tokens far past the maximum length, which were counted and not kept.
    omitted: int = 0
    images: Sequence[ImageSpan] = ()

    @property
    def length(self) -> int:
        return len(self.ids) + self.omitted


@dataclass(slots=True)
class Encoded:
    sequences: Sequence[TokenSequence]
    stop_ids: set[int] = field(default_factory=set)
    dropped_reasoning: bool = False
    # What does not reach the model as it was given: the reason, by the finding to file it under.
    losses: dict[FindingKind, str] = field(default_factory=dict)


# Why a row teaches nothing, after the finding to file it under. A lost answer is already filed.
Useless = tuple[FindingKind | None, str] | None


class Encoder(ABC):
    """Each task names one. Plain text has no template. With `everything`, prompts are trained too."""

    def __init__(self, tokenizer: Any, template: Any, max_length: int, everything: bool) -> None:
        self._tokenizer, self._max_length, self._everything = tokenizer, max_length, everything
        self._template: ChatTemplate = template
        self._codec = Codec(tokenizer)
        # Past this many characters, a text is worth counting before it is tokenised.
        self._horizon = 16 * min(max(max_length, 8192), 65_536)

    @abstractmethod
    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]: ...

    @staticmethod
    def why_useless(sequences: Sequence[TokenSequence], limit: int) -> Useless:
        """Of one example's sequences, were they cut after `limit` tokens."""
        if any(any(sequence.mask[1:limit]) for sequence in sequences):
            return None
        return None, f"The answer starts after the maximum length of {limit:,} tokens."

    def _shortened(self, text: str) -> tuple[str, int]:
        return self._codec.shorten(text, self._max_length) if len(text) > self._horizon else (text, 0)

    def _check_ids(self, encoded: Encoded, ids: list[int], texts: Iterable[str]) -> None:
        if "altered" not in encoded.losses and (reason := self._codec.alteration(ids, texts)):
            encoded.losses["altered"] = reason


def encoder_of(task: TaskName) -> type[Encoder]:
    encoder: type[Encoder] = resolve_name(TASKS[task].encoder)
    return encoder


class TextEncoder(Encoder):
    """Every token is trained. A long text goes on in further sequences, so none of it is lost."""

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        bos, eos = added_bos(self._tokenizer), self._tokenizer.eos_token_id
        texts = [example.data["text"] for example in examples]
        at_once = self._codec.encode(["" if is_long(text) else text for text in texts])
        for example, text, found in zip(examples, texts, at_once, strict=True):
            encoded, ids = Encoded([], {eos}), array("i")
            for stretch, chunk in self._codec.chunks(text) if is_long(text) else [(text, found)]:
                self._check_ids(encoded, chunk, [stretch])
                ids.extend(chunk)
            # Text that was formatted by hand may have its own BOS and EOS.
            if bos and ids[:1].tolist() != bos:
                ids.insert(0, *bos)
            if ids[-1:].tolist() != [eos]:
                ids.append(eos)
            encoded.sequences = _Windows(ids, bos, self._max_length, example.data, self._tokenizer)
            yield encoded if encoded.sequences else BadRow("The text has no tokens.")


class _Windows(Sequence[TokenSequence]):
    """A text's sequences, each made when it is asked for: as lists, a book's ids take ten times the room."""

    def __init__(
        self, ids: "array[int]", bos: list[int], max_length: int, whole: dict[str, Any], tokenizer: Any
    ) -> None:
        self._ids, self._bos = ids, bos
        self._starts = starts = range(1, len(ids), max_length - 1)
        parts = ({"text": tokenizer.backend_tokenizer.decode(self._window(start))} for start in starts)
        self._parts = [whole] if len(starts) == 1 else list(parts)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        ids = self._window(self._starts[index])
        return TokenSequence(ids, b"\1" * len(ids), self._parts[index])

    def _window(self, start: int) -> list[int]:
        # Nothing predicts a first token, so each later sequence starts with a BOS or the token before.
        return (self._bos or [self._ids[start - 1]]) + self._ids[start : start + self._starts.step].tolist()


class ChatEncoder(Encoder):
    """Each reply is trained after exactly the tokens that its prompt has at inference.

    Turns share a sequence for as long as each prompt carries on from the reply before it. Where the template
    rewrites the history instead, the turn starts a sequence of its own.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, max_length: int, everything: bool) -> None:
        super().__init__(tokenizer, template, max_length, everything)
        self._anchors = {text: tokenizer.convert_tokens_to_ids(text) for text in template.used_tokens}
        self._anchors[template.stop] = tokenizer.convert_tokens_to_ids(template.stop)
        # With these flags, whether a special token is matched depends on the text around it.
        flags = [tokenizer.added_tokens_decoder[token] for token in self._anchors.values()]
        self._may_miss_anchors = any(token.normalized or token.single_word for token in flags)

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        rendered = [self._render(example) for example in examples]
        texts = [text for turns in rendered if isinstance(turns, list) for text in self._texts(turns)]
        ids = iter(self._codec.encode(texts))
        for example, turns in zip(examples, rendered, strict=True):
            yield self._assemble(example, turns, ids) if isinstance(turns, list) else turns

    def _render(self, example: Example) -> list[Turn] | BadRow:
        turns = []
        try:
            for turn in self._template.turns(example.data["messages"], example.data.get("tools")):
                (prompt, before), (reply, within) = self._shortened(turn.prompt), self._shortened(turn.reply)
                omitted = before + within
                turns.append(replace(turn, prompt=prompt, reply=reply, omitted=omitted) if omitted else turn)
                if before:
                    # This answer is lost to the maximum length, and so is every later one.
                    break
        except BadRow as refusal:
            return refusal
        return turns

    def _texts(self, turns: list[Turn]) -> Iterator[str]:
        """What to encode for each turn: all of it, and the end of its prompt alone."""
        for prompt, turn in zip(_new_prompts(turns), turns, strict=True):
            yield prompt + turn.reply
            yield prompt[max(0, *map(prompt.rfind, self._anchors)) :]

    def _prompt_ids(self, prompt: str, whole: list[int], ending: list[int]) -> list[int]:
        """The prompt's own tokens. Up to its last special token, they are those of the whole turn."""
        anchor = max(self._anchors, key=prompt.rfind)
        if not (count := prompt.count(anchor)):
            return ending
        places = [place for place, token in enumerate(whole) if token == ending[0]]
        if ending[0] == self._anchors[anchor] and len(places) >= count and not self._may_miss_anchors:
            return whole[: places[count - 1]] + ending
        return self._codec.encode([prompt])[0]

    def _assemble(self, example: Example, turns: list[Turn], encodings: Iterator[list[int]]) -> Encoded:
        messages = example.data["messages"]
        ends = [position + 1 for position, message in enumerate(messages) if position and is_answer(message)]
        sequences: list[TokenSequence] = []
        encoded = Encoded(sequences, set(), any(turn.dropped_reasoning for turn in turns), _losses(turns))
        if after := len(messages) - ends[-1]:
            encoded.losses["trailing"] = (
                f"Its last {f'{after:,} turns are' if after > 1 else 'turn is'} left out."
            )
        history: list[int] = []
        mask = b""
        for index, (turn, asked) in enumerate(zip(turns, _new_prompts(turns), strict=True)):
            whole = next(encodings)
            prompt = self._prompt_ids(asked, whole, next(encodings))
            stop: int = self._tokenizer.convert_tokens_to_ids(turn.stop)
            encoded.stop_ids.add(stop)
            reply = whole[len(prompt) :]
            is_clean = whole[: len(prompt)] == prompt and reply[-1:] == [stop]
            if not is_clean:
                # A token formed across the join, such as two line breaks. At inference the prompt ends there.
                reply = [*self._codec.encode([turn.reply.removesuffix(turn.stop)])[0], stop]
            self._check_ids(encoded, prompt + reply, [asked, turn.reply])
            if index and _carries_on(turns[index - 1], turn):
                prompt, whole = prompt[1:], whole[1:]
            else:
                history, mask = [], b""
            if any(mask):
                sequences.pop()
            mask += bytes(len(prompt)) + b"\1" * len(reply)
            part = example.data | {"messages": messages[: ends[index]]}
            sequences.append(TokenSequence(history + prompt + reply, mask, part, turn.omitted))
            history = history + whole
            mask = mask if is_clean else bytes(len(history))
        if self._everything:
            self._train_everything(sequences, messages)
        for sequence in sequences:
            self._find_images(sequence)
        return encoded

    def _find_images(self, sequence: TokenSequence) -> None:
        """No token of an image is trained. A row ends at a trained token, so it is never cut inside one."""
        sight = self._template.sight
        if not sight or not (images := images_of(sequence.example["messages"])):
            return
        ids, mask = sequence.ids, bytearray(sequence.mask)
        sequence.images = sight.spans(self._tokenizer, ids, images)
        frame = set(self._tokenizer.convert_tokens_to_ids(list(sight.frame)))
        for span in sequence.images:
            start, end = span.start, span.end
            while start and ids[start - 1] in frame:
                start -= 1
            while end < len(ids) and ids[end] in frame:
                end += 1
            mask[start:end] = bytes(end - start)
        sequence.mask = bytes(mask)

    def _train_everything(self, sequences: list[TokenSequence], messages: list[Message]) -> None:
        """But for turns that are marked not to be, and for what the sequence before has trained."""
        muted = [turn for turn in messages if turn["role"] == "assistant" and not is_answer(turn)]
        pieces = [value for turn in muted for _, value in pieces_of(turn, False) if str(value).strip()]
        before: list[int] = []
        for sequence in sequences:
            ids = sequence.ids
            shared = sum(1 for _ in takewhile(bool, map(int.__eq__, before, ids)))
            mask = bytearray(sequence.mask[:shared] + b"\1" * (len(ids) - shared))
            for start, end in self._stretches(ids) if pieces else ():
                text = self._codec.decode(ids[start:end])
                if any(is_in(value, text) for value in pieces):
                    mask[start:end] = sequence.mask[start:end]
            sequence.mask, before = bytes(mask), ids

    def _stretches(self, ids: list[int]) -> Iterable[tuple[int, int]]:
        """Each runs up to one of the template's own tokens, and takes that in."""
        anchors = set(self._anchors.values())
        return pairwise([0, *(end for end, token in enumerate(ids, 1) if token in anchors), len(ids)])


class FeedbackEncoder(ChatEncoder):
    """One sequence for each example, which ends with the answer that its thumb judges."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, max_length: int, everything: bool) -> None:
        super().__init__(tokenizer, template, max_length, everything=False)


class PairEncoder(Encoder):
    """Two sequences for each example: the prompt with its chosen answer, then with its rejected one."""

    @staticmethod
    def why_useless(sequences: Sequence[TokenSequence], limit: int) -> Useless:
        chosen, rejected = sequences
        if lost := Encoder.why_useless([chosen], limit) or Encoder.why_useless([rejected], limit):
            return lost
        if chosen.ids == rejected.ids:
            return "unusable", "The chosen and the rejected answer are the same."
        if chosen.ids[:limit] == rejected.ids[:limit]:
            return "unusable", f"The two answers only differ after the maximum length of {limit:,} tokens."
        return None

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        chat = ChatEncoder(self._tokenizer, self._template, self._max_length, everything=False)
        sides = chat.encode([_side(e, side) for e in examples for side in ("chosen", "rejected")])
        for chosen, rejected in zip(sides, sides, strict=True):
            if isinstance(chosen, BadRow) or isinstance(rejected, BadRow):
                yield chosen if isinstance(chosen, BadRow) else rejected
            elif len(chosen.sequences) + len(rejected.sequences) > 2:
                yield BadRow(
                    "An answer has several turns, which this chat template cannot keep in one piece."
                )
            else:
                yield Encoded(
                    [*chosen.sequences, *rejected.sequences],
                    chosen.stop_ids | rejected.stop_ids,
                    chosen.dropped_reasoning or rejected.dropped_reasoning,
                    rejected.losses | chosen.losses,
                )


class PromptEncoder(Encoder):
    """The prompt alone, with nothing trained: the model writes the rest."""

    @staticmethod
    def why_useless(sequences: Sequence[TokenSequence], limit: int) -> Useless:
        if len(sequences[0].ids) > limit:
            return "long_prompt", f"The prompt is longer than the maximum length of {limit:,} tokens."
        return None

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        stop: int = self._tokenizer.convert_tokens_to_ids(self._template.stop)
        for example in examples:
            try:
                turn = self._template.open_turn(example.data["messages"], example.data.get("tools"))
            except BadRow as refusal:
                yield refusal
            else:
                text, omitted = self._shortened(turn.prompt)
                [ids] = self._codec.encode([text])
                sequence = TokenSequence(ids, bytes(len(ids)), example.data, omitted)
                encoded = Encoded([sequence], {stop}, losses=_losses([turn]))
                self._check_ids(encoded, ids, [text])
                yield encoded


def _losses(turns: list[Turn]) -> dict[FindingKind, str]:
    left_out = {part for turn in turns for part in turn.left_out}
    return dict(loss for part, loss in reversed(_LOSSES.items()) if part in left_out)


def _side(pair: Example, side: str) -> Example:
    tools = {"tools": pair.data["tools"]} if "tools" in pair.data else {}
    return Example(pair.row, {"messages": as_context(pair.data["prompt"]) + pair.data[side], **tools})


def _carries_on(before: Turn, turn: Turn) -> bool:
    return turn.prompt.startswith(before.prompt + before.reply)


def _new_prompts(turns: list[Turn]) -> Iterator[str]:
    """Each turn's prompt, less what the turn before it has covered."""
    for index, turn in enumerate(turns):
        prompt = turn.prompt
        if index and _carries_on(before := turns[index - 1], turn):
            # No token spans a stop token, so the text from the last one on is enough.
            prompt = prompt[len(before.prompt) + len(before.reply) - len(before.stop) :]
        yield prompt
