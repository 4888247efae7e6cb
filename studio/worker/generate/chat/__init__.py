"""The playground and /v1 at the generator: from a question to its prompt, and from tokens to replies."""

from .session import ChatSession

__all__ = ["ChatSession"]
