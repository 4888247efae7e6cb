"""What passes between the three parts of a generation: the maker of rows, the teacher and the schedule."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...data.examples.messages import Message, split_reasoning
from ...openai_client import EndpointReply
from ...protocol.generation import Cause
from .journal import JournalEntry, Key

CHARACTERS_PER_TOKEN = 4
OTHER_THINK_TAGS = (("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Topic:
    """A prompt or a passage."""

    row: int
    # What the teacher is sent.
    messages: list[Message]
    # What the maker needs to turn the replies into rows.
    source: dict[str, Any]
    tools: Any = field(default=None)

    @property
    def guessed_tokens(self) -> int:
        return len(json.dumps([self.messages, self.tools], ensure_ascii=False)) // CHARACTERS_PER_TOKEN


class Drop(NamedTuple):
    row: int
    cause: Cause
    detail: str


class MadeRow(NamedTuple):
    cells: dict[str, Any]
    # Rows with the same are duplicates.
    identity: str


class Maker(Protocol):
    # What every reply is to fit.
    schema: dict[str, Any] | None
    # The most rows that one topic gives.
    rows_each: int

    def topics(self) -> Iterator[Topic | Drop]: ...

    def grade(self, answered: Sequence[tuple[Topic, list[JournalEntry]]]) -> None:
        """Give a `score` to the entries that need one."""

    def rows(self, topic: Topic, entries: list[JournalEntry]) -> Iterator[MadeRow | Drop]: ...


class Writer(Protocol):
    """A teacher. It puts each reply in the journal as soon as it has it."""

    def ask(self, topic: Topic, sample: int) -> None:
        """Returns at once."""

    def collect(self) -> dict[Key, Drop | None]:
        """The requests that have ended since the last call, with a `Drop` where there is no reply."""


def text_and_reasoning(row: int, reply: EndpointReply) -> tuple[str, str] | Drop:
    said = reply.text.lstrip()
    for opening, closing in OTHER_THINK_TAGS:
        if said.startswith(opening):
            said = "<think>" + said.removeprefix(opening).replace(closing, "</think>", 1)
    reasoning, text = split_reasoning(said)
    if reply.cut_off or text.lstrip().startswith("<think>"):
        return Drop(row, "cut_off", (reply.text or reply.reasoning or "")[-200:])
    if not text.strip() and not reply.tool_calls:
        return Drop(row, "empty", "")
    return text.strip(), (reply.reasoning or reasoning).strip()
