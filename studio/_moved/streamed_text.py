"""`StreamedText` as released: it takes any function that decodes, where today's needs a tokenizer."""

from collections.abc import Callable, Sequence

# What half a character decodes to, until the token with its other bytes comes.
UNFINISHED = "\ufffd"


class RedecodedText:
    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str], before: Sequence[int] = ()
    ) -> None:
        """The text ends before the first of `stops`. Tokens `before` it are decoded too, but not sent."""
        self._decode, self._stops, self._ids = decode, stops, list(before)
        self._text = decode(self._ids).rstrip(UNFINISHED)
        self._sent = len(self._text)
        self.stopped = False

    def add(self, token: int) -> str:
        self._ids.append(token)
        self._text = self._decode(self._ids)
        if places := [at for stop in self._stops if (at := self._text.find(stop, self._sent)) >= 0]:
            self._text, self.stopped = self._text[: min(places)], True
            return self.rest()
        fresh = self._text[self._sent :].rstrip(UNFINISHED)
        could_be_a_stop = (
            at for at in range(len(fresh)) if any(stop.startswith(fresh[at:]) for stop in self._stops)
        )
        piece = fresh[: next(could_be_a_stop, None)]
        self._sent += len(piece)
        return piece

    def rest(self) -> str:
        """What was held back, once no token will follow."""
        piece, self._sent = self._text[self._sent :], len(self._text)
        return piece
