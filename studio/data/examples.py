"""Rows become examples: a conversation, a text, a preference pair or a prompt, whatever the file's form."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..recipe import Task
from .importing import import_file
from .layouts import Layout, fold, prompts_layout, recognise
from .mapping import Mapping, MappingError, Template, cell, list_columns, propose, text_columns
from .messages import (
    BadRow,
    Message,
    check_conversation,
    is_blank,
    parse_cell,
    read_messages,
    read_tools,
    read_transcript,
    read_turns_or_text,
)
from .table import Cells, Row, Skip, TableFolder, cell_text

# Rows looked at to recognise or propose a layout.
SAMPLE_ROWS = 50
# Called with each of a reader's notes for the user, such as which sheet it chose.
Tell = Callable[[str], object]


@dataclass(frozen=True, slots=True)
class Example:
    row: int
    # {"messages"}, {"text"} or {"prompt", "chosen", "rejected"}; a conversation may also have "tools".
    # For GRPO, "messages" is the prompt alone, beside an "answer" or None, and the row's own "columns".
    data: dict[str, Any]


class Mapper:
    """Reads one table's rows as examples. A mapping that does not fit the table is a MappingError."""

    def __init__(self, table: TableFolder, mapping: Mapping) -> None:
        self.table = table
        self._mapping = mapping
        sample = table.page(0, SAMPLE_ROWS)
        self._templates = {
            part: Template(part, source, table.table.columns)
            for part in ("system", "prompt", "answer")
            if (source := getattr(mapping, part))
        }
        self.layout = self._choose_layout(table_layout(table), sample)
        usual: dict[str, Task] = {"text": "text", "preference": "dpo"}
        self.task: Task = mapping.task or usual.get(self.layout.kind, "sft")

    def describe(self) -> str:
        parts = {part: f'"{column}"' for part, column in self.layout.parts.items()}
        parts |= dict.fromkeys(self._templates, "its template")
        if "prompt" in self._templates:
            parts.pop("context", None)
        return f"{self.layout.name}: " + ", ".join(f"{part} from {origin}" for part, origin in parts.items())

    def __iter__(self) -> Iterator[Example | Skip]:
        for item in self.table.with_unreadable():
            yield self.read(item) if isinstance(item, Row) else item

    def read(self, row: Row) -> Example | Skip:
        try:
            return Example(row.number, self._read(row.cells, self._layout_of(row.cells)))
        except BadRow as reason:
            return Skip(row.number, str(reason))

    def _choose_layout(self, layout: Layout | None, sample: list[Row]) -> Layout:
        given = self._templates.keys() - {"system"}
        if self._mapping.task == "dpo" and (layout is None or layout.kind != "preference"):
            raise MappingError(
                "task",
                "DPO needs the columns `chosen` and `rejected`, and this table has "
                f"{list_columns(self.table.table.columns)}. Rename them, or choose another task.",
            )
        if layout and layout.kind == "preference" and given == {"prompt"} and self._mapping.task != "text":
            return layout
        if self._mapping.task == "dpo" and given:
            raise MappingError(
                "answer", "DPO reads its answers from `chosen` and `rejected`. Remove this template."
            )
        if self._mapping.task == "grpo" and (layout is None or layout.kind == "text" or "prompt" in given):
            return self._prompts_layout()
        if len(given) == 2:
            return Layout("Templates", "pair", {})
        if self._mapping.task == "text" and given:
            return Layout("Plain text", "text", {})
        if self._mapping.task == "text" and layout is None:
            lengths = text_columns(sample)
            column = max(lengths, key=lambda name: (fold(name) == "text", lengths[name]), default="")
            return Layout("Plain text", "text", {"text": column})
        if given and self._mapping.task != "grpo" and (layout is None or layout.kind != "pair"):
            missing = "answer" if "prompt" in given else "prompt"
            raise MappingError(
                missing,
                f"The {missing} template is missing. Give one over the columns "
                f"{list_columns(self.table.table.columns)}, or set `task: text` to learn plain text.",
            )
        if layout is None or (layout.kind == "text" and self._mapping.task == "sft"):
            guess = propose(sample)
            example = f'`prompt: "{guess.prompt}"` and `answer: "{guess.answer or "{column}"}"`'
            is_sheet = self.table.table.format in ("CSV", "XLSX")
            raise MappingError(
                "prompt",
                f"The columns {list_columns(self.table.table.columns)} are not recognised as a prompt and "
                f"an answer. Give templates, such as {example}, or set `task: text` to learn plain text."
                + " If those are cells and not names, add a header row."
                * is_sheet,
            )
        return layout

    def _prompts_layout(self) -> Layout:
        layout = prompts_layout(self.table.table.columns)
        if "prompt" in layout.parts or "prompt" in self._templates:
            return layout
        raise MappingError(
            "prompt",
            f"None of the columns {list_columns(self.table.table.columns)} is recognised as a prompt. "
            'Give a template, such as `prompt: "{column}"`.',
        )

    def _layout_of(self, cells: Cells) -> Layout:
        """A JSON file joined from several may change its layout from row to row."""
        main = next(iter(self.layout.parts.values()), None)
        if main is None or cell(cells, main) is not None or self._templates.keys() - {"system"}:
            return self.layout
        own = recognise(name for name, value in cells.items() if value is not None)
        return own if own and {own.kind, self.layout.kind} <= {"pair", "conversation"} else self.layout

    def _read(self, cells: Cells, layout: Layout) -> dict[str, Any]:
        parts: Cells = {part: cell(cells, column) for part, column in layout.parts.items()}
        parts |= {part: template.fill(cells) for part, template in self._templates.items()}
        if "prompt" in self._templates:
            parts.pop("context", None)
        if "answer" in self._templates and self._templates["answer"].has_only_blanks(cells):
            parts["answer"] = ""
        if self.task == "text":
            return {"text": _as_text(parts, layout)}
        if self.task == "grpo":
            data = self._read_request(parts) | {"columns": cells}
        elif layout.kind == "preference":
            data = self._read_preference(parts)
        else:
            messages = self._with_system(self._read_turns(parts), parts)
            check_conversation(messages)
            data = {"messages": messages}
        wrapper = parts["prompt"] if isinstance(parts.get("prompt"), dict) else {}
        tools = read_tools(parts.get("tools") or wrapper.get("tools"))
        return data | {"tools": tools} if tools else data

    def _read_turns(self, parts: Cells) -> list[Message]:
        if "conversation" in parts:
            return read_messages(parts["conversation"])
        return self._read_prompt(parts) + self._turns(parts, "answer", "assistant")

    def _turns(self, parts: Cells, part: str, role: str) -> list[Message]:
        if part in self._templates:
            return [{"role": role, "content": parts[part]}]
        return read_turns_or_text(parts.get(part), role)

    def _read_prompt(self, parts: Cells) -> list[Message]:
        turns = self._turns(parts, "prompt", "user")
        if turns and not is_blank(parts.get("context")):
            turns[-1]["content"] = _paragraphs(turns[-1]["content"], parts["context"])
        return _read_history(parts.get("history")) + turns

    def _with_system(self, messages: list[Message], parts: Cells) -> list[Message]:
        has_own = bool(messages) and messages[0]["role"] == "system"
        if is_blank(parts.get("system")) or (has_own and "system" not in self._templates):
            return messages
        return [{"role": "system", "content": cell_text(parts["system"])}, *messages[has_own:]]

    def _read_request(self, parts: Cells) -> dict[str, Any]:
        """Everything before the last answer. That answer, if there is one, is only for rewards to read."""
        if "chosen" in parts:
            turns = self._read_preference(parts)["messages"]
        else:
            turns = self._with_system(self._read_turns(parts), parts)
        answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else ""
        if "answer" in self._templates:
            answer = parts["answer"]
        if not turns or turns[-1]["role"] in ("system", "assistant") or not turns[-1]["content"].strip():
            raise BadRow("The prompt is empty.")
        return {"messages": turns, "answer": answer if answer.strip() else None}

    def _read_preference(self, parts: Cells) -> dict[str, Any]:
        chosen, rejected = (_read_side(parts[side]) for side in ("chosen", "rejected"))
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        repeated = [] if "prompt" in self._templates else chosen[:shared]
        prompt = self._with_system(repeated or self._read_prompt(parts), parts)
        answers = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        for side, turns in answers.items():
            if not turns or turns[-1]["role"] != "assistant":
                raise BadRow(f"The {side} answer is missing.")
            check_conversation(prompt + turns)
        if self.task == "dpo":
            return {"prompt": prompt, **answers}
        return {"messages": as_context(prompt) + answers["chosen"]}


def as_context(prompt: list[Message]) -> list[Message]:
    """Nobody chose the earlier replies in a prompt, so they are not trained."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]


def table_layout(table: TableFolder) -> Layout | None:
    """The table's layout, or None if the user has to give templates."""
    layout = recognise(table.table.columns)
    if layout and layout.kind == "conversation" and fold(layout.parts["conversation"]) != "messages":
        # A "dialogue" may be prose, as in a set of summaries.
        values = [cell(row.cells, layout.parts["conversation"]) for row in table.page(0, SAMPLE_ROWS)]
        if all(isinstance(value, str) and not value.lstrip().startswith("[") for value in values):
            return recognise(name for name in table.table.columns if name != layout.parts["conversation"])
    return layout


def _paragraphs(*values: Any) -> str:
    return "\n\n".join(cell_text(value) for value in values if not is_blank(value))


def _as_text(parts: Cells, layout: Layout) -> str:
    if layout.kind == "conversation":
        values = [turn["content"] for turn in read_messages(parts["conversation"])]
    elif layout.kind == "preference":
        values = [turn["content"] for turn in _read_side(parts["chosen"])]
    else:
        values = [parts.get(part) for part in ("system", "text", "prompt", "context", "answer")]
    if not (text := _paragraphs(*values)):
        raise BadRow("The text is empty.")
    return text


def _read_side(value: Any) -> list[Message]:
    return read_transcript(value) or read_turns_or_text(value, "assistant")


def _read_history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as [prompt, answer] pairs."""
    history = [] if is_blank(value) else parse_cell(value, "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        return [{"role": roles[i], "content": cell_text(pair[i])} for pair in history for i in (0, 1)]
    return read_messages(history)


def nothing_usable(reasons: Counter[str], advice: str) -> InputError:
    causes = " ".join(
        f"{count:,} {'row' if count == 1 else 'rows'}: {reason}" for reason, count in reasons.most_common(3)
    )
    return InputError(f"No usable rows. {causes} {advice}")


FIX_THE_ROWS = "Correct the rows, choose other columns with templates, or set `task: text` for plain text."


@dataclass(frozen=True)
class Preview:
    # True if the table needs no templates.
    recognised: bool
    # Templates to start from, if it does.
    proposal: Mapping | None
    # How the columns are read, in words, and the task that follows: a `recipe.Task`.
    layout: str | None = None
    task: str | None = None
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    # Why the mapping cannot be used, and the setting to change.
    error: str | None = None
    error_field: str | None = None


def preview(table: TableFolder, mapping: Mapping, limit: int = 5) -> Preview:
    """The first examples under a mapping, quickly enough to follow typing. A mistake is in the result."""
    has_prompts = mapping.task == "grpo" and "prompt" in prompts_layout(table.table.columns).parts
    recognised = bool(table_layout(table) or has_prompts)
    proposal = None if recognised else propose(table.page(0, SAMPLE_ROWS))
    try:
        mapper = Mapper(table, mapping)
    except MappingError as error:
        return Preview(recognised, proposal, error=str(error), error_field=error.field)
    examples: list[Example] = []
    skipped: list[Skip] = []
    for item in mapper:
        if isinstance(item, Example):
            examples.append(item)
        else:
            skipped.append(item)
        if len(examples) >= limit or len(skipped) >= 2000:
            break
    problem = None
    if not examples and len(skipped) == table.table.rows + table.table.unreadable:
        problem = str(nothing_usable(Counter(skip.reason for skip in skipped), FIX_THE_ROWS))
    return Preview(recognised, proposal, mapper.describe(), mapper.task, examples, skipped[:limit], problem)


def read_file(file: Path, mapping: Mapping, tell: Tell | None = None) -> Iterator[Example | Skip]:
    """Every row of a file, in order. A file with nothing usable is refused before the first is given."""
    with tempfile.TemporaryDirectory(prefix="tuneloft-") as scratch:
        for note in import_file(file, Path(scratch) / "table").notes:
            if tell:
                tell(note)
        items = iter(Mapper(TableFolder(Path(scratch) / "table"), mapping))
        leading: list[Skip] = []
        for item in items:
            if isinstance(item, Example):
                yield from chain(leading, [item], items)
                return
            leading.append(item)
        raise nothing_usable(Counter(skip.reason for skip in leading), FIX_THE_ROWS)


def write_document(file: Path, mapping: Mapping, out: IO[str], tell: Tell | None = None) -> None:
    """Stream `{"examples": [...], "skipped": [...]}`. Nothing is written if the file is refused."""
    skipped = []
    separator = '{"examples": [\n'
    for item in read_file(file, mapping, tell):
        if isinstance(item, Skip):
            skipped.append(asdict(item))
        else:
            out.write(separator + json.dumps(item.data))
            separator = ",\n"
    out.write(f'\n], "skipped": {json.dumps(skipped)}}}\n')
