"""A first guess at templates for a table in no recognised layout, or the reason why none is safe."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Any

from ..table import Row, cell_text, fold
from .layouts import holds_only_prompts
from .mapping import Mapping, list_columns
from .messages import MEDIA_NAME, is_turn, unpacked
from .prompts import ONLY_PROMPTS

_PROMPT_NAMES = (
    "prompt",
    "question",
    "instruction",
    "input",
    "text",
    "source",
    "sentence",
    "article",
    "query",
)
_REPLY_NAMES = ("answer", "response", "output", "target", "correct_answer", "best_answer", "chosen")
_ANSWER_NAMES = (*_REPLY_NAMES, "label", "category", "intent", "summary")
USUAL_NAMES = {*_PROMPT_NAMES, *_ANSWER_NAMES, "id"}
_NUMBERING = re.compile(r"(\w+_)?(id|uuid)|idx|index|no|unnamed\w*|column_\d+")
# Columns that are about an example, or that hold what a model should not say.
_NEVER_PROPOSED = re.compile(
    r"tools|functions|meta|metadata|extra_info|reward_model|system(_\w+)?|choices|options|\w+_state"
    r"|(\w+_)?(rejected|(dis|non_)preferred|incorrect|wrong|bad|worse|negative|loser|distractor)(\d|_\w+)?"
)
_RIVAL = re.compile(r"(response|answer|completion|output|conversation|summary|human_ref)_?([abjk]|\d)")
_RESHAPE = "Save each conversation as one row, with its turns in a list called `messages`."


def text_columns(rows: Sequence[Row]) -> dict[str, float]:
    """Each column's mean length, without numbering and ids unless there is nothing else."""
    names = [name for name in dict.fromkeys(name for row in rows for name in row.cells) if name]
    values = {name: [cell_text(row.cells.get(name)).strip() for row in rows] for name in names}
    lengths = {name: mean(map(len, texts)) for name, texts in values.items()}
    return {n: size for n, size in lengths.items() if size and not _NUMBERING.fullmatch(fold(n))} or lengths


def obstacle_to_proposing(rows: Sequence[Row]) -> str | None:
    """What the table seems to be, and what to do, where any two of its columns would train rubbish."""
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    roles = [name for name in columns if all(is_turn({"role": row.cells.get(name)}) for row in rows)]
    if {"role", "from", "speaker", "sender"} & set(map(fold, roles)):
        return f"Each row is a single turn, as in OpenAssistant's table of messages. {_RESHAPE}"
    stems = Counter(match[1] for name in columns if (match := _RIVAL.fullmatch(fold(name))))
    if rivals := [name for name in columns if (m := _RIVAL.fullmatch(fold(name))) and stems[m[1]] > 1]:
        return (
            f"{list_columns(rivals)} look like rival answers. For DPO, put the better one of each row in "
            "`chosen` and the other in `rejected`. To learn one column as it is, give templates."
        )
    nested = [name for name in columns if any(_holds_turns(unpacked(row.cells.get(name))) for row in rows)]
    if nested:
        return f"There are turns in {list_columns(nested)}. For prompts alone, set `task: grpo`. {_RESHAPE}"
    return ONLY_PROMPTS if holds_only_prompts(rows) else None


def propose(rows: Sequence[Row]) -> Mapping:
    """Nothing is set in it if there is no safe guess."""
    lengths = {
        name: size
        for name, size in text_columns(rows).items()
        if not (_NEVER_PROPOSED.fullmatch(fold(name)) or MEDIA_NAME.fullmatch(fold(name)))
    }
    plain = [name for name in lengths if not any(_is_nested(unpacked(row.cells.get(name))) for row in rows)]
    if not plain or obstacle_to_proposing(rows):
        return Mapping()
    answer, prompt = _named(list(lengths), _ANSWER_NAMES), _named(plain, _PROMPT_NAMES)
    # Otherwise the two longest columns, in the order of the file. One that never changes teaches nothing.
    varied = [name for name in plain if len({cell_text(row.cells.get(name)) for row in rows}) > 1]
    ranked = sorted(
        set(plain) - {prompt, answer}, key=lambda name: (name not in varied, -lengths[name], name)
    )
    others = [name for name in plain if name in ranked[: (prompt, answer).count(None)]]
    # JSON may be what the model should write, but is seldom what it is asked.
    others += [name for name in lengths if name not in plain and name != answer]
    if prompt is None and others and others[0] in plain:
        prompt = others.pop(0)
    if answer is None and others:
        answer = others.pop(0)
    if prompt and answer:
        return Mapping(prompt=f"{{{prompt}}}", answer=f"{{{answer}}}")
    return Mapping(prompt=f"{{{prompt or answer}}}", task="text")


def _named(columns: list[str], names: tuple[str, ...]) -> str | None:
    by_name = {fold(column): column for column in columns}
    return next((by_name[name] for name in names if name in by_name), None)


def _inside(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or any(isinstance(item, dict | list) for item in _inside(value))


def _holds_turns(value: Any) -> bool:
    return is_turn(value) or any(map(_holds_turns, _inside(value)))
