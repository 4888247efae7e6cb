"""Text from tokens as they come, in whole characters, and without the start of what may be a stop."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def undecided_from(text: str, marks: Sequence[str]) -> int:
    """Where the end of the text starts to spell one of the marks, or else its length."""
    first = max(0, len(text) - max(map(len, marks), default=0))
    places = (at for at in range(first, len(text)) if any(mark.startswith(text[at:]) for mark in marks))
    return next(places, len(text))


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
            ends = [undecided_from(fresh, self._stops)]
        piece = fresh[: min(ends, default=None)]
        self._sent += len(piece)
        return piece
