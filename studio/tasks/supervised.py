"""Learning given tokens: the answers in a conversation, or all of a text."""

from .base import Task


class Sft(Task):
    name, title = "sft", "Learn the answers"


class PlainText(Task):
    name, title = "text", "Learn plain text"
    encoder = "tuneloft.data.tokens.encoders:TextEncoder"
    example_kind = "text"
    has_prompts = False
