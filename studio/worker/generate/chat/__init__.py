"""The playground and /v1 at the generator: from a question to its prompt, and from tokens to replies."""

from ..scheduler import LONGEST_CONTEXT
from .session import ChatSession
from .streamed_text import StreamedText

__all__ = ["LONGEST_CONTEXT", "ChatSession", "StreamedText"]
