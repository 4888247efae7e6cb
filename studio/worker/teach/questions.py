"""Questions and answers about each passage."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...data.passages import passages_in
from ...data.split import fingerprint
from ...data.table import TableFolder, cell_text
from ...files import as_text
from ...protocol.specs import GenerateSpec
from ...recipe.generation import QUESTIONS_PROMPT
from .interface import OTHER_THINK_TAGS, Drop, MadeRow, Topic, text_and_reasoning
from .journal import JournalEntry
from .replies import json_pairs, pairs_in

WORDS_IN_AN_ECHO = 3
# Only English is checked. Elsewhere, the prompt has to do.
LEANS_ON_THE_PASSAGE = re.compile(
    r"\b(?:(?:according to|based on|(?:mentioned|described|discussed|stated) in) (?:the|this) "
    r"(?:(?:given|provided|above) )?(?:passage|text|document|excerpt)|(?:in|of|does) (?:the|this) passage)"
    r"(?=\s*(?:[,.?:]|$|above\b|say\b|mention\b))",
    re.IGNORECASE,
)


class QuestionMaker:
    def __init__(self, spec: GenerateSpec) -> None:
        self._spec, self._settings = spec, spec.settings
        self.rows_each = count = spec.settings.questions_per_passage
        pair = _object(question={"type": "string"}, answer={"type": "string"})
        pairs = {"type": "array", "items": pair, "minItems": count, "maxItems": count}
        self.schema: dict[str, Any] | None = _object(pairs=pairs)
        self._system = [{"role": "system", "content": text}] if (text := spec.settings.system) else []

    def topics(self) -> Iterator[Topic | Drop]:
        seen = set()
        for passage in passages_in(TableFolder(self._spec.table), self._spec.source_name):
            cells = passage.cells
            if (text := fingerprint(cells["text"])) in seen:
                yield Drop(passage.number, "duplicate", cells["text"])
                continue
            seen.add(text)
            messages = [*self._system, {"role": "user", "content": self._prompt(cells)}]
            yield Topic(passage.number, messages, cells)

    def _prompt(self, cells: dict[str, Any]) -> str:
        """In one pass, so that braces in a passage stay text."""
        values = {**cells, "passage": cells["text"], "count": self.rows_each}
        return re.sub(
            r"\{(passage|count|file|page|heading)\}",
            lambda name: cell_text(values.get(name[1])),
            self._settings.questions_prompt,
        )

    def grade(self, answered: Sequence[tuple[Topic, list[JournalEntry]]]) -> None:
        pass

    def rows(self, topic: Topic, entries: list[JournalEntry]) -> Iterator[MadeRow | Drop]:
        reply = entries[0].reply
        # Its reasoning is about writing questions, and is no part of any answer.
        if isinstance(read := text_and_reasoning(topic.row, reply), Drop):
            yield read
            # The pairs before the cut are whole.
            reasons = any(opening in reply.text for opening in ("<think>", *dict(OTHER_THINK_TAGS)))
            pairs = [] if reasons else json_pairs(reply.text)
        elif not (pairs := pairs_in(read[0])):
            yield Drop(topic.row, "malformed", read[0])
        for question, answer in pairs:
            yield self._row(topic, question, answer)

    def _row(self, topic: Topic, question: Any, answer: Any) -> MadeRow | Drop:
        said = as_text(f"{cell_text(question)} {cell_text(answer)}")
        if not isinstance(question, str) or not isinstance(answer, str | int | float):
            return Drop(topic.row, "malformed", said)
        question, answer = as_text(question.strip()), as_text(cell_text(answer).strip())
        if not all(any(map(str.isalnum, text)) for text in (question, answer)):
            return Drop(topic.row, "empty", said)
        if LEANS_ON_THE_PASSAGE.search(question) or LEANS_ON_THE_PASSAGE.search(answer):
            return Drop(topic.row, "dependent", said)
        asked = " ".join(question.casefold().split()).rstrip("?. ")
        # Small teachers copy our instructions. An edited prompt's own sentences may be meant as questions.
        if len(asked.split()) >= WORDS_IN_AN_ECHO and asked in QUESTIONS_PROMPT.casefold():
            return Drop(topic.row, "malformed", said)
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        cells: dict[str, Any] = {"messages": self._system * self._settings.keep_system + turns}
        cells |= {f"source_{name}": topic.source.get(name) for name in ("file", "page", "heading")}
        cells["source_passage"] = topic.source["text"]
        return MadeRow(cells, asked)


def _object(**properties: Any) -> dict[str, Any]:
    shape = {"type": "object", "properties": properties}
    return shape | {"required": list(properties), "additionalProperties": False}
