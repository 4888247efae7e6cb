"""Holds a model to a JSON schema, by ruling out each token that would break it."""

from collections.abc import Collection
from typing import Any

import llguidance.hf
from llguidance import LLMatcher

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
