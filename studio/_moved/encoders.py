"""The encoders, from before all took the same arguments."""

from typing import Any

from ..data.tokens import encoders
from ..data.tokens.chat_template import ChatTemplate
from ..data.tokens.tokenizer import Tokenization


class TextEncoder(encoders.TextEncoder):
    def __init__(self, setup: Tokenization, max_length: int) -> None:
        super().__init__(setup.tokenizer, None, max_length, everything=False)


class PairEncoder(encoders.PairEncoder):
    def __init__(self, tokenizer: Any, template: ChatTemplate, max_length: int) -> None:
        super().__init__(tokenizer, template, max_length, everything=False)


class PromptEncoder(encoders.PromptEncoder):
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        super().__init__(tokenizer, template, max_length=0, everything=False)
