"""Holds a model to a JSON schema, by ruling out each token that would break it."""

from collections.abc import Collection, Sequence
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher
from torch import Tensor

# A small model that may write any white space often writes nothing else.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonGrammar:
    def __init__(self, schema: dict[str, Any], tokenizer: Any, stop_ids: Collection[int]) -> None:
        """Raises ValueError for a schema or a tokenizer that llguidance does not take."""
        tokens = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(stop_ids))
        self._start = LLMatcher(tokens, LLMatcher.grammar_from_json_schema(schema, SPACING), log_level=0)
        if self._start.is_error():
            raise ValueError(self._start.get_error().partition("\n")[0])

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def constraint(self, prompts: int) -> "JsonConstraint":
        return JsonConstraint([self._start.deep_copy() for _ in range(prompts)])


class JsonConstraint:
    def __init__(self, matchers: list[LLMatcher]) -> None:
        self._matchers = matchers

    def restrict(self, logits: Tensor, places: Sequence[int]) -> Tensor:
        # Not llguidance's own kernel, which is compiled at its first use.
        masks = bytearray().join(self._matchers[place].compute_logit_bias() for place in places)
        allowed = torch.frombuffer(masks, dtype=torch.uint8).view(len(places), -1).to(logits.device)
        # A model's head may have more rows than its tokenizer has tokens, or fewer.
        allowed = torch.nn.functional.pad(allowed, (0, logits.shape[1] - allowed.shape[1]))
        return logits.masked_fill(allowed == 0, -torch.inf)

    def accept(self, tokens: dict[int, int]) -> None:
        for place, token in tokens.items():
            self._matchers[place].consume_token(token)
