"""Released members of the engines and trainers."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Protocol

UNKNOWN_FEATURES = ("attention_dropout", "resid_pdrop", "attn_logit_softcapping", "final_logit_softcapping")
course = property(attrgetter("inputs"))


def summed_loss(self: Any, rows: Sequence[Any]) -> float:
    return -sum(float(scores.sum()) for scores in self.log_probabilities(rows))


class Decoding(Protocol):
    def start(self, prompts: Sequence[Sequence[int]]) -> Any: ...

    def advance(self, tokens: Any, unfinished: Sequence[int]) -> Any: ...
