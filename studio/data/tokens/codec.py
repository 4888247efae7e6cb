"""Text to token ids and back, in little memory however long the text."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from os.path import commonprefix
from typing import Any

# The library takes some 500 bytes for each character of the text that it is given.
_AT_ONCE = 200_000
_CHUNK = 40_000
_OVERLAP = 1000
_SHOWN = 30


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer

    def encode(self, texts: list[str]) -> list[list[int]]:
        # As in `apply_chat_template`, the tokenizer adds nothing: the template prints the one BOS.
        short = ["" if is_long(text) else text for text in texts]
        found = self._backend.encode_batch_fast(short, add_special_tokens=False)
        return [
            [id for _, ids in self.chunks(text) for id in ids] if is_long(text) else encoding.ids
            for text, encoding in zip(texts, found, strict=True)
        ]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def chunks(self, text: str) -> Iterator[tuple[str, list[int]]]:
        """Stretches of the text, each with the ids that it has within the whole.

        Tokens near a cut may be wrong. So each chunk is read from a little before its start, at the start of
        a token, to a little past its end.
        """
        start = done = 0
        while done < len(text):
            encoding = self._backend.encode(text[start : start + _CHUNK], add_special_tokens=False)
            ids, starts = encoding.ids, [start + begin for begin, _ in encoding.offsets]
            end = start + _CHUNK
            last = len(ids) if end >= len(text) else bisect_left(starts, end - _OVERLAP)
            until = starts[last] if last < len(ids) else end
            yield text[done:until], ids[bisect_left(starts, done) : last]
            start = starts[bisect_left(starts, end - 2 * _OVERLAP)] if last < len(ids) else end
            done = until

    def shorten(self, text: str, keep: int) -> tuple[str, int]:
        """The text with a gap after more than `keep` tokens, and about how many tokens the gap stands for."""
        head = kept = omitted = 0
        end = len(text) - _OVERLAP
        for start in range(0, end, _CHUNK):
            [ids] = self.encode([text[start : min(start + _CHUNK, end)]])
            if kept <= keep + _OVERLAP:
                head, kept = start + _CHUNK, kept + len(ids)
            else:
                omitted += len(ids)
        return (f"{text[:head]} […] {text[end:]}", omitted) if omitted else (text, 0)

    def alteration(self, ids: list[int], texts: Iterable[str]) -> str | None:
        """How the ids differ from the texts that they were made from, in words. None if they do not.

        A tokenizer may compose accents, and add or take spaces around its added tokens.
        """
        decoded, texts = self.decode(ids), list(texts)
        if decoded == "".join(texts):
            return None
        decoded, position = unicodedata.normalize("NFC", decoded), 0
        added = any_of(self._added[id] for id in self._added.keys() & set(ids))
        for stretch in (stretch for text in texts for stretch in added.split(text)):
            wanted = unicodedata.normalize("NFC", stretch.strip())
            if (found := decoded.find(wanted, position)) < 0:
                return _difference(wanted, decoded[position:], added)
            position = found + len(wanted)
        return None

    @cached_property
    def _added(self) -> dict[int, str]:
        return {id: token.content for id, token in self._backend.get_added_tokens_decoder().items()}


def is_long(text: str) -> bool:
    return len(text) > _AT_ONCE


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _difference(wanted: str, decoded: str, added: re.Pattern[str]) -> str:
    while marker := added.match(decoded := decoded.lstrip()):
        decoded = decoded[marker.end() :]
    start = max(0, len(commonprefix([wanted, decoded])) - _SHOWN // 3)  # noqa: RUF071 (these are not paths)
    return f"The tokenizer turns {wanted[start : start + _SHOWN]!r} into {decoded[start : start + _SHOWN]!r}."
