"""Examples become sequences of token ids with a loss mask: the one place where Tuneloft tokenises."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from .chat_template import ChatTemplate, Turn
from .examples import Example, as_context
from .messages import BadRow, is_answer
from .tokenizer import Tokenization, added_bos


@dataclass(slots=True)
class Sequence:
    ids: list[int]
    # A byte for each token: 1 where it is trained.
    mask: bytes
    # The part of the example that this sequence holds.
    example: dict[str, Any]


@dataclass(slots=True)
class Encoded:
    sequences: list[Sequence]
    stop_ids: set[int] = field(default_factory=set)
    dropped_reasoning: bool = False


class TextEncoder:
    """Every token is trained. A long text goes on in further sequences, so none of it is lost."""

    def __init__(self, setup: Tokenization, max_length: int) -> None:
        self._tokenizer = setup.tokenizer
        self._bos = added_bos(setup.tokenizer)
        self._max_length = max_length

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        eos: int = self._tokenizer.eos_token_id
        all_ids = _encode(self._tokenizer, [example.data["text"] for example in examples])
        for example, ids in zip(examples, all_ids, strict=True):
            # Text that was formatted by hand may have its own BOS and EOS.
            ids = (self._bos if ids[:1] != self._bos else []) + ids + ([eos] if ids[-1:] != [eos] else [])
            # Nothing predicts a first token, so each later sequence starts with a BOS or the token before.
            step = self._max_length - 1
            windows = [(self._bos or [ids[at - 1]]) + ids[at : at + step] for at in range(1, len(ids), step)]
            parts = [example.data] if len(windows) == 1 else [self._as_text(window) for window in windows]
            sequences = [Sequence(w, b"\1" * len(w), part) for w, part in zip(windows, parts, strict=True)]
            yield Encoded(sequences, {eos}) if sequences else BadRow("The text has no tokens.")

    def _as_text(self, ids: list[int]) -> dict[str, Any]:
        return {"text": self._tokenizer.backend_tokenizer.decode(ids)}


class ChatEncoder:
    """Each reply is trained after exactly the tokens that its prompt has at inference.

    Turns share a sequence for as long as each prompt carries on from the reply before it. Where the template
    rewrites the history instead, the turn starts a sequence of its own.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, max_length: int, everything: bool) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._everything = everything
        self._anchors = {text: tokenizer.convert_tokens_to_ids(text) for text in template.used_tokens}
        self._anchors[template.stop] = tokenizer.convert_tokens_to_ids(template.stop)
        # With these flags, whether a special token is matched depends on the text around it.
        flags = [tokenizer.added_tokens_decoder[token] for token in self._anchors.values()]
        self._may_miss_anchors = any(token.normalized or token.single_word for token in flags)
        # No turn this far into a conversation can be within the maximum length.
        self._horizon = 16 * max(max_length, 8192)

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        rendered = [self._render(example) for example in examples]
        texts = [text for turns in rendered if isinstance(turns, list) for text in self._texts(turns)]
        ids = iter(_encode(self._tokenizer, texts))
        for example, turns in zip(examples, rendered, strict=True):
            yield self._assemble(example, turns, ids) if isinstance(turns, list) else turns

    def _render(self, example: Example) -> list[Turn] | BadRow:
        turns = []
        try:
            for turn in self._template.turns(example.data["messages"], example.data.get("tools")):
                turns.append(turn)
                if len(turn.prompt) > self._horizon:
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
        return _encode(self._tokenizer, [prompt])[0]

    def _assemble(self, example: Example, turns: list[Turn], encodings: Iterator[list[int]]) -> Encoded:
        messages = example.data["messages"]
        ends = [position + 1 for position, message in enumerate(messages) if position and is_answer(message)]
        encoded = Encoded([], dropped_reasoning=any(turn.dropped_reasoning for turn in turns))
        prompts = list(_new_prompts(turns))
        history: list[int] = []
        mask = b""
        for index, turn in enumerate(turns):
            whole = next(encodings)
            prompt = self._prompt_ids(prompts[index], whole, next(encodings))
            if index and _carries_on(turns[index - 1], turn):
                prompt, whole = prompt[1:], whole[1:]
            else:
                history, mask = [], b""
            stop: int = self._tokenizer.convert_tokens_to_ids(turn.stop)
            encoded.stop_ids.add(stop)
            reply = whole[len(prompt) :]
            is_clean = whole[: len(prompt)] == prompt and reply[-1:] == [stop]
            if not is_clean:
                # A token formed across the join, such as two line breaks. At inference the prompt ends there.
                reply = [*_encode(self._tokenizer, [turn.reply.removesuffix(turn.stop)])[0], stop]
            if any(mask):
                encoded.sequences.pop()
            mask += bytes(len(prompt)) + b"\1" * len(reply)
            part = example.data | {"messages": messages[: ends[index]]}
            encoded.sequences.append(Sequence(history + prompt + reply, mask, part))
            history = history + whole
            mask = mask if is_clean else bytes(len(history))
        if self._everything:
            _train_everything(encoded.sequences)
        return encoded


class PairEncoder:
    """Two sequences for each example: the prompt with its chosen answer, then with its rejected one."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, max_length: int) -> None:
        self._chat = ChatEncoder(tokenizer, template, max_length, everything=False)

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        sides = self._chat.encode([_side(e, side) for e in examples for side in ("chosen", "rejected")])
        for chosen, rejected in zip(sides, sides, strict=True):
            if isinstance(chosen, BadRow) or isinstance(rejected, BadRow):
                yield chosen if isinstance(chosen, BadRow) else rejected
            elif len(chosen.sequences) + len(rejected.sequences) > 2:
                yield BadRow(
                    "An answer has several turns, which this chat template cannot keep in one piece."
                )
            else:
                yield Encoded(
                    chosen.sequences + rejected.sequences,
                    chosen.stop_ids | rejected.stop_ids,
                    chosen.dropped_reasoning or rejected.dropped_reasoning,
                )


class PromptEncoder:
    """The prompt alone, with nothing trained: the model writes the rest."""

    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template

    def encode(self, examples: list[Example]) -> Iterator[Encoded | BadRow]:
        stop: int = self._tokenizer.convert_tokens_to_ids(self._template.stop)
        for example in examples:
            try:
                text = self._template.request(example.data["messages"], example.data.get("tools"))
            except BadRow as refusal:
                yield refusal
            else:
                [ids] = _encode(self._tokenizer, [text])
                yield Encoded([Sequence(ids, bytes(len(ids)), example.data)], {stop})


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


def _train_everything(sequences: list[Sequence]) -> None:
    """What a sequence shares with the one before it has been trained there."""
    before: list[int] = []
    for sequence in sequences:
        shared = sum(1 for _ in takewhile(bool, map(int.__eq__, before, sequence.ids)))
        sequence.mask = sequence.mask[:shared] + b"\1" * (len(sequence.ids) - shared)
        before = sequence.ids


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # As in `apply_chat_template`, the tokenizer adds nothing: the template prints the one BOS.
    return [
        found.ids for found in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    ]
