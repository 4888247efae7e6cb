"""Cells that flag a row: a thumb up or down, a sound beside the text, a sheet's error."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..table import Cells, Row, Skip, cell_text, fold
from .mapping import MappingError, cell, list_columns
from .messages import BadRow, is_blank, unpacked

_THUMBS = (
    "kto_tag",
    "kto_label",
    "desirable",
    "is_good",
    "thumbs",
    "thumbs_up",
    "thumb",
    "feedback",
    "label",
)
# These say whether to train on a row, and not whether its answer is good.
_COLUMNS = {*_THUMBS, "weight", "loss_weight", "loss", "train"}
# Taken for thumbs only by a task that needs some.
_PERHAPS_THUMBS = ("rating", "vote", "liked", "helpful", "good", "correct", "score")
_BAD = {"false", "bad", "undesirable", "rejected", "thumbs_down", "down", "👎", "falsch", "faux", "falso"}
_GOOD = {"true", "good", "desirable", "chosen", "thumbs_up", "up", "👍", "wahr", "vrai", "verdadero", "vero"}
_BAD |= {"dislike", "disliked"}
_GOOD |= {"like", "liked"}
# These may as well be the names of two classes.
_ZEROS, _ONES = {"0", "0.0", "-1", "no"}, {"1", "1.0", "yes"}
_THUMB_WORDS = dict.fromkeys(_GOOD | _ONES | {"+1", "positive"}, True)
_THUMB_WORDS |= dict.fromkeys(_BAD | _ZEROS | {"-1.0", "negative"}, False)
_NOT_TRAINED = re.compile(r"(audio|video)s?(_(url|path|file)s?)?")
_SKIN_TONES = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")
_SHEET_ERRORS = {"#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}


class MarkedBad(BadRow):
    def __init__(self, column: str) -> None:
        self.column = column
        super().__init__(f'Its answer is marked as bad, in the column "{column}".')


@dataclass(frozen=True, slots=True)
class ThumbsDown(Skip):
    """A row that a task which learns from feedback would use."""


class Thumbs:
    """The column that says of each answer whether it is good."""

    def __init__(self, columns: Sequence[str], sample: Sequence[Row]) -> None:
        """`columns` are those that no template or layout takes."""
        by_name = {fold(column): column for column in columns}
        named = [by_name[name] for name in (*_THUMBS, *_PERHAPS_THUMBS) if name in by_name]
        words = {name: [w for row in sample if (w := _word(cell(row.cells, name)))] for name in named}
        known = {name: sum(word in _THUMB_WORDS for word in words[name]) for name in named}
        # Stars from 1 to 5 would otherwise be read as a thumbs-up for the worst.
        fitting = [
            name for name in named if known[name] >= 0.8 * len(words[name]) and not _is_scale(words[name])
        ]
        if not fitting:
            odd = next((f'"{n}" holds "{w}"' for n in named for w in words[n] if w not in _THUMB_WORDS), None)
            has = f"the other columns are {list_columns(columns)}" if columns else "no column is left for it"
            raise MappingError(
                "task",
                "KTO needs a column called `label`, `thumbs` or `feedback` that says true or false, up or "
                f"down, or 1 or 0, and here {odd or has}. Add such a column, or choose another task.",
            )
        self.column = max(fitting, key=known.__getitem__)

    def is_good(self, cells: Cells) -> bool:
        if (good := _THUMB_WORDS.get(word := _word(cell(cells, self.column)))) is None:
            problem = f'"{word}" is neither a thumbs-up nor a thumbs-down' if word else "It has no thumb"
            raise BadRow(f'{problem}, in the column "{self.column}". Write true or false there.')
        return good


def is_thumb_name(column: str) -> bool:
    return fold(column) in _THUMBS


class Flags:
    """The columns that flag a table's rows, among those that no template takes."""

    def __init__(self, columns: Sequence[str], sample: Sequence[Row], is_recognised: bool) -> None:
        """Under the user's own templates, only an outright "false" or "bad" is taken for a flag."""
        self._bad: dict[str, set[str]] = {}
        for column in (column for column in columns if fold(column) in _COLUMNS):
            seen = {_word(row.cells.get(column)) for row in sample} - {""}
            is_weight = "weight" in fold(column)
            is_binary = is_recognised and (is_weight or seen <= _BAD | _GOOD | _ZEROS | _ONES)
            # Among the names of many classes, "bad" is just another.
            self._bad[column] = _BAD | _ZEROS if is_binary else _BAD if seen <= _BAD | _GOOD else {"false"}
        self._media = [name for name in columns if is_recognised and _NOT_TRAINED.fullmatch(fold(name))]

    def check_media(self, cells: Cells) -> list[str]:
        """Gives the columns that it took into account."""
        for column in self._media:
            if not is_blank(unpacked(cells.get(column))):
                raise BadRow(f'It has a sound or a video, in "{column}". Only text and images are trained.')
        return self._media

    def check_answer(self, cells: Cells) -> list[str]:
        words = {column: _word(cells.get(column)) for column in self._bad}
        for column, word in words.items():
            if word in self._bad[column]:
                raise MarkedBad(column)
        return [column for column, word in words.items() if word in _GOOD or self._is_one(column, word)]

    def _is_one(self, column: str, word: str) -> bool:
        return word in _ONES and "0" in self._bad[column]


def sheet_errors(cells: Cells, used: Iterable[str]) -> list[str]:
    values = ((column, cells.get(column)) for column in sorted(used))
    return [
        f'The cell in "{column}" shows the error {value}'
        for column, value in values
        if isinstance(value, str) and value in _SHEET_ERRORS
    ]


def _word(value: object) -> str:
    word = _SKIN_TONES.sub("", cell_text(value)[:40]).strip().lower()
    return word.replace(" ", "_").replace("thumbs-", "thumbs_")


def _is_scale(words: Iterable[str]) -> bool:
    return any(word not in _THUMB_WORDS and re.fullmatch(r"-?[\d.]+", word) for word in words)
