"""Asks a judge or an outside model for its likeliest answer, so that a comparison can be repeated."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..openai_client import EndpointClient, EndpointReply, RequestRefusedError


class GreedyClient(EndpointClient):
    # Some reasoning models take no temperature.
    has_to_sample = False

    def ask(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> EndpointReply:
        if not self.has_to_sample:
            try:
                return self.chat(messages, temperature=0, **options)
            except RequestRefusedError as refusal:
                if "temperature" not in str(refusal):
                    raise
                self.has_to_sample = True
        return self.chat(messages, **options)
