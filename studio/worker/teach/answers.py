"""Answers to each prompt: one, the best of several, or the best and the worst as a pair."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...data.examples.mapper import Example, Mapper
from ...data.examples.mapping import Mapping
from ...data.examples.messages import Message, as_context
from ...data.json_schemas import JsonSchema
from ...data.records import to_json
from ...data.split import fingerprint
from ...data.table import Row, Skip, TableFolder, cell_text
from ...grading.calls import turn_as_text
from ...grading.catalog import check_rewards
from ...grading.graders import GradedPrompt, score_texts
from ...grading.scorer import Scorer, weighted_sum
from ...protocol.specs import GenerateSpec
from ...tasks import REWARDED_TASK
from .asking import instructed
from .interface import Drop, MadeRow, Topic, text_and_reasoning
from .journal import JournalEntry
from .replies import json_in

OF_A_PASSAGE = ("source_file", "source_page", "source_heading", "source_passage")
LINES_IN_A_LIST = 20


class AnswerMaker:
    rows_each = 1

    def __init__(self, spec: GenerateSpec, scorer: Scorer | None) -> None:
        self._settings, self._scorer = spec.settings, scorer
        self._mapper = Mapper(
            TableFolder(spec.table), Mapping(task=REWARDED_TASK, prompt=spec.settings.prompt)
        )
        self.schema = schema = spec.settings.json_schema
        self._checker = None if schema is None else JsonSchema(schema)
        # A server that enforces the schema does not show it to the model.
        self._shape = (
            None if schema is None else f"Reply with JSON alone, which fits this schema: {to_json(schema)}"
        )

    def topics(self) -> Iterator[Topic | Drop]:
        seen, has_answers = set(), False
        for example in _examples(self._mapper):
            if isinstance(example, Skip):
                yield Drop(example.row, "unusable", example.reason)
                continue
            messages, tools = example.data["messages"], example.data.get("tools")
            has_answers |= example.data["answer"] is not None
            if (prompt := fingerprint(to_json([messages, tools]))) in seen:
                yield Drop(example.row, "duplicate", messages[-1]["content"])
                continue
            seen.add(prompt)
            sent = instructed(messages, self._settings.system, self._shape)
            yield Topic(example.row, sent, example.data, tools)
        if seen and self._scorer:
            check_rewards(self._settings.graders, has_answers, noun="grader")

    def grade(self, answered: Sequence[tuple[Topic, list[JournalEntry]]]) -> None:
        if self._scorer is None:
            return
        due = [
            (GradedPrompt.of_example(topic.row, topic.source, {}), turn_as_text(answer), entry)
            for topic, entries in answered
            for entry in entries
            if entry.score is None and not isinstance(answer := self._answer(entry), Drop)
        ]
        if not due:
            return
        prompts, texts, entries = zip(*due, strict=True)
        for entry, scores in zip(entries, score_texts(self._scorer, prompts, texts), strict=True):
            values = {name: score.value for name, score in scores.items()}
            # Counted as 0, a judge's silence would make a good answer the rejected one.
            silent = [one for one in self._settings.graders if values[one.name] is None]
            if len(silent) < len(values) and not any(one.is_judge for one in silent):
                entry.score = weighted_sum(self._settings.graders, values)

    def rows(self, topic: Topic, entries: list[JournalEntry]) -> Iterator[MadeRow | Drop]:
        scored = []
        for entry in entries:
            if isinstance(answer := self._answer(entry), Drop):
                yield answer
            elif self._scorer and entry.score is None:
                yield Drop(topic.row, "ungraded", turn_as_text(answer))
            else:
                scored.append((entry.score or 0.0, answer))
        if scored:
            yield self._row(topic, scored)

    def _row(self, topic: Topic, scored: list[tuple[float, Message]]) -> MadeRow | Drop:
        settings = self._settings
        (high, best), (low, worst) = (pick(scored, key=lambda one: one[0]) for pick in (max, min))
        if settings.min_score is not None and high < settings.min_score:
            return Drop(topic.row, "low", f"{high:g} for: {turn_as_text(best)}")
        prompt = instructed(topic.source["messages"], settings.system if settings.keep_system else None)
        cells: dict[str, Any]
        if settings.keep == "best":
            # Earlier answers in a conversation are not the teacher's.
            cells = {"messages": [*as_context(prompt), best]}
        elif high == low or best == worst:
            return Drop(topic.row, "tie", f"{high:g} for: {turn_as_text(best)}")
        else:
            cells = {"prompt": prompt, "chosen": [best], "rejected": [worst]}
        cells |= {"tools": topic.tools} if topic.tools else {}
        # Prompts that were made from a passage stay together in the split.
        cells |= {name: value for name, value in topic.source["columns"].items() if name in OF_A_PASSAGE}
        return MadeRow(cells | {"source_row": topic.row}, str(topic.row))

    def _answer(self, entry: JournalEntry) -> Message | Drop:
        if isinstance(read := text_and_reasoning(entry.row, entry.reply), Drop):
            return read
        text, reasoning = read
        answer: Message = {"role": "assistant", "content": text}
        try:
            if calls := entry.reply.tool_calls:
                functions = [call | {"arguments": json_in(call["arguments"])} for call in calls]
                answer["tool_calls"] = [{"type": "function", "function": one} for one in functions]
            elif self._checker:
                if problem := self._checker.problem_with(value := json_in(text)):
                    return Drop(entry.row, "malformed", problem)
                # In one style, and without a fence.
                answer["content"] = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return Drop(entry.row, "malformed", f"It is not JSON: {text or entry.reply.tool_calls}")
        return answer | {"reasoning_content": reasoning} if reasoning else answer


def _examples(mapper: Mapper) -> Iterator[Example | Skip]:
    """Plain text is read by paragraphs. As prompts, one with hardly a blank line is a list, one to a line."""
    table = mapper.table
    if table.table.format == "Text":
        breaks = sum(cell_text(row.cells.get("text")).count("\n") for row in table)
        if table.table.rows == 1 or breaks >= LINES_IN_A_LIST * table.table.rows:
            return (mapper.read(line) if isinstance(line, Row) else line for line in _lines(table))
    return iter(mapper)


def _lines(table: TableFolder) -> Iterator[Row | Skip]:
    number = 0
    for row in table.with_unreadable():
        if isinstance(row, Skip):
            yield row
            continue
        for line in cell_text(row.cells.get("text")).split("\n"):
            # An edit may have given a row more lines than it had in the file.
            number = max(number + 1, row.number)
            yield Row(number, {"text": line.strip()})
