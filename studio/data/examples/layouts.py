"""The layouts that are recognised: which column holds what, and which converter reads it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..table import Row, cell_text, fold
from .converters import (
    CallConverter,
    CaptionConverter,
    ConversationConverter,
    Converter,
    LabelConverter,
    PairConverter,
    PreferenceConverter,
    SpanConverter,
)
from .mapping import cell
from .messages import TRUTHS, is_blank, is_conversation, unpacked
from .prompts import look_like_prompts
from .trees import ChatGptConverter, ReplyTreeConverter

LayoutKind = Literal["conversation", "pair", "preference", "text"]
# For each part of an example, the names that its column may have, the likeliest first.
Columns = dict[str, tuple[str, ...]]


def _side_names(*sides: str) -> tuple[str, ...]:
    things = (
        "response",
        "messages",
        "output",
        "answer",
        "completion",
        "conversation",
        "conversations",
        "text",
    )
    longer = (name for side in sides for thing in things for name in (f"{side}_{thing}", f"{thing}_{side}"))
    return (*sides, *longer)


_CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "chat_messages")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user", "human")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "assistant")
_CHOSEN = _side_names("chosen", "preferred", "accepted")
_REJECTED = _side_names("rejected", "non_preferred", "dispreferred")
_PAIR = {"prompt": _PROMPTS, "answer": _ANSWERS}
_INSTRUCTED = {"prompt": ("instruction",)}

# Parts that a layout uses where it finds them.
_SETTING = {
    "system": ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction"),
    "tools": ("tools", "functions", "toolconfig"),
}
_REFERENCE = {
    "reference": ("answer", "final_answer", "expected_answer", "ground_truth", "reward_model", "solution")
}
_AROUND_A_PROMPT = _SETTING | {
    "question": ("question", "query"),
    "context": ("input", "context"),
    "passage": ("context", "passage"),
    "history": ("history",),
}
_REASONING = {
    "reasoning": ("reasoning_content", "reasoning", "thinking", "complex_cot", "cot", "chain_of_thought")
}
_AROUND_A_PAIR = _AROUND_A_PROMPT | _REASONING | _REFERENCE
_AROUND_TURNS = _SETTING | {"answer": _ANSWERS} | _REFERENCE
_AROUND_SIDES = {"prompt": _CONVERSATIONS + _PROMPTS} | _AROUND_A_PROMPT
# Beside `text`, these only describe a document. Any other column may be a label that the user wants learnt.
_ABOUT_A_TEXT = re.compile(
    r"|(\w+_)?(id|url|date|time|timestamp|count|path)|idx|index|unnamed\w*|column_\d+"
    r"|title|source|meta|metadata|language|lang|license|language_score|dump|split|file|file_?name|page|heading"
)


@dataclass(frozen=True)
class Layout:
    name: str
    kind: LayoutKind
    # From each part of an example, such as "prompt", to the column that holds it.
    parts: dict[str, str]
    converter: type[Converter] = field(default=PairConverter, compare=False)


@dataclass(frozen=True)
class KnownLayout:
    # It may name the columns found, as in "{prompt}".
    name: str
    kind: LayoutKind
    converter: type[Converter]
    columns: Columns
    optional: Columns = field(default_factory=dict)
    # Where a name is not enough: what some cell of a part has to be like.
    holds: dict[str, Callable[[Any], bool]] = field(default_factory=dict)
    # What the table's other columns have to be called, if that matters.
    beside: re.Pattern[str] | None = None


def _is_list(value: Any) -> bool:
    """A "dialogue" may be prose, as in a set of summaries."""
    return not isinstance(value, str) or value.lstrip().startswith("[")


def _is_turns(value: Any) -> bool:
    return is_conversation(unpacked(value))


def _is_no_flag(value: Any) -> bool:
    return cell_text(value).strip().lower() not in TRUTHS


def _is_calls(value: Any) -> bool:
    return isinstance(calls := unpacked(value), list) and any(map(_with_key("name"), calls))


def _with_key(key: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(inner := unpacked(value), dict) and key in inner


def _turns(name: str, columns: tuple[str, ...], check: Callable[[Any], bool] | None = None) -> KnownLayout:
    holds = {"conversation": check} if check else {}
    return KnownLayout(
        name, "conversation", ConversationConverter, {"conversation": columns}, _AROUND_TURNS, holds
    )


def _pairs(name: str, columns: Columns) -> KnownLayout:
    return KnownLayout(name, "pair", PairConverter, columns, _AROUND_A_PAIR)


def _sides(chosen: tuple[str, ...], **holds: Callable[[Any], bool]) -> KnownLayout:
    columns = {"chosen": chosen, "rejected": _REJECTED}
    return KnownLayout("Preference pairs", "preference", PreferenceConverter, columns, _AROUND_SIDES, holds)


_ASKED = {"prompt": _PROMPTS, "answer": ("answers",)}
_EXPORTED: Columns = {"nodes": ("mapping",), "last": ("current_node",)}
_ROOTED = {"root": ("prompt",), "tree": ("message_tree_id", "tree_state")}

# The first that fits is taken.
LAYOUTS = [
    _sides(_CHOSEN),
    # ms-swift adds the rejected side to an ordinary example.
    _sides(_ANSWERS + _CONVERSATIONS, rejected=_is_no_flag),
    _turns("Messages", ("messages",)),
    _turns("ShareGPT", ("conversations",), _is_list),
    _turns("Gemini", ("contents",), _is_turns),
    KnownLayout("ChatGPT export", "conversation", ChatGptConverter, _EXPORTED),
    KnownLayout(
        "Reply trees", "conversation", ReplyTreeConverter, _ROOTED, {}, {"root": _with_key("replies")}
    ),
    _pairs("Alpaca", _INSTRUCTED | {"answer": ("output",)}),
    _pairs("Dolly", _INSTRUCTED | {"answer": ("response",)}),
    _pairs("{prompt} and {answer}", _PAIR),
    KnownLayout(
        "xLAM", "pair", CallConverter, _ASKED | {"tools": ("tools",)}, _SETTING, {"answer": _is_calls}
    ),
    KnownLayout("SQuAD", "pair", SpanConverter, _ASKED, _AROUND_A_PROMPT, {"answer": _with_key("text")}),
    # A column called "dialogue" beside a prompt and an answer is more likely a passage than a list of turns.
    _turns("Messages", _CONVERSATIONS, _is_list),
    KnownLayout("Plain text", "text", PairConverter, {"text": ("text",)}, beside=_ABOUT_A_TEXT),
]


def recognise(columns: Iterable[str], sample: Sequence[Row] = ()) -> Layout | None:
    """By the names alone, unless there is a sample of rows."""
    columns = list(columns)
    by_name = _by_name(columns)
    for known in [*LAYOUTS, *_turns_by_any_name(columns, sample)]:
        parts = _claim(by_name, known.columns)
        if parts.keys() != known.columns.keys():
            continue
        others = by_name.keys() - set(map(fold, parts.values()))
        if known.beside and not all(map(known.beside.fullmatch, others)):
            continue
        # Passages are a document's, however many of them end in a question.
        if known.kind == "text" and "file" not in others and _asks(parts["text"], sample):
            continue
        if all(_may_hold(check, parts[part], sample) for part, check in known.holds.items()):
            name = known.name.format(**{part: fold(column) for part, column in parts.items()})
            parts = _claim(by_name, known.columns | known.optional)
            return Layout(name[0].upper() + name[1:], known.kind, parts, known.converter)
    return None


def images_layout(columns: Iterable[str]) -> Layout | None:
    """For a table with images, in which no other layout was found."""
    by_name = _by_name(columns)
    for name, converter, answers in (
        ("Images and labels", LabelConverter, ("label", "labels", "class", "category")),
        ("Images and captions", CaptionConverter, ("caption", "text", "description", *_ANSWERS)),
    ):
        parts = _claim(by_name, {"answer": answers, "prompt": _PROMPTS} | _SETTING)
        if "answer" in parts:
            return Layout(name, "pair", parts, PairConverter if "prompt" in parts else converter)
    return None


def prompts_layout(columns: Iterable[str]) -> Layout:
    """For GRPO, whichever parts there are: it needs no answer, and a template may be the prompt."""
    by_name = _by_name(columns)
    return Layout(
        "Prompts", "pair", _claim(by_name, _PAIR | {"prompt": (*_PROMPTS, "text")} | _AROUND_A_PAIR)
    )


def holds_only_prompts(sample: Sequence[Row]) -> bool:
    """Whether the rows ask, and no column could be an answer."""
    filled = dict.fromkeys(name for row in sample for name, value in row.cells.items() if not is_blank(value))
    if (layout := recognise(filled, sample)) is not None:
        column = layout.parts.get("conversation") if "answer" not in layout.parts else None
        chats = [unpacked(cell(row.cells, column)) for row in sample] if column else []
        return bool(chats) and all(map(_is_unanswered, chats))
    parts = prompts_layout(filled).parts
    if "prompt" not in parts or parts.keys() & {"answer", "reference", "reasoning"}:
        return False
    if not all(_ABOUT_A_TEXT.fullmatch(fold(name)) for name in filled if name not in parts.values()):
        return False
    return fold(parts["prompt"]) != "text" or _asks(parts["prompt"], sample)


def _asks(column: str, sample: Sequence[Row]) -> bool:
    return look_like_prompts([cell_text(cell(row.cells, column)) for row in sample])


def _is_unanswered(turns: Any) -> bool:
    return isinstance(turns, list) and all(
        isinstance(turn, dict) and turn.get("role", turn.get("from")) in ("system", "user", "human")
        for turn in turns
    )


def _may_hold(check: Callable[[Any], bool], column: str, sample: Sequence[Row]) -> bool:
    values = [value for row in sample if not is_blank(value := cell(row.cells, column))]
    return any(map(check, values)) or not sample


def _turns_by_any_name(columns: list[str], sample: Sequence[Row]) -> list[KnownLayout]:
    """The only column of turns, if they are answered. Several would be rivals."""
    found = [name for name in columns if sample and _is_turns(sample[0].cells.get(name))]
    if len(found) != 1 or fold(found[0]) in _REJECTED + _PROMPTS + ("history",):
        return []
    return [
        _turns("Messages", (fold(found[0]),), lambda value: _is_turns(value) and len(unpacked(value)) > 1)
    ]


def _by_name(columns: Iterable[str]) -> dict[str, str]:
    """Of two that fold alike, the first."""
    return {fold(column): column for column in reversed(list(columns))}


def _claim(by_name: dict[str, str], wanted: Columns) -> dict[str, str]:
    """Each column can play one part. Whole names are matched, in any case."""
    found: dict[str, str] = {}
    for part, names in wanted.items():
        free = (by_name[name] for name in names if name in by_name and by_name[name] not in found.values())
        if (column := next(free, None)) is not None:
            found[part] = column
    return found
