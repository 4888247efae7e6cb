"""Cells that say a row must not be trained: a thumbs-down, an image beside the text, a sheet's error."""

from collections.abc import Iterable, Sequence

from ..table import Cells, Row, cell_text, fold
from .messages import MEDIA_NAME, BadRow, is_blank, unpacked

_COLUMNS = {"label", "kto_tag", "kto_label", "desirable", "is_good", "thumbs", "thumbs_up", "feedback"}
_COLUMNS |= {"weight", "loss_weight", "loss", "train"}
_BAD = {"false", "bad", "undesirable", "rejected", "thumbs_down", "down", "👎", "falsch", "faux", "falso"}
_GOOD = {"true", "good", "desirable", "chosen", "thumbs_up", "up", "👍", "wahr", "vrai", "verdadero", "vero"}
# These may as well be the names of two classes.
_ZEROS, _ONES = {"0", "0.0", "-1", "no"}, {"1", "1.0", "yes"}
_SHEET_ERRORS = {"#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}


class MarkedBad(BadRow):
    def __init__(self, column: str) -> None:
        self.column = column
        super().__init__(f'Its answer is marked as bad, in the column "{column}".')


class Marks:
    """The columns that judge a table's rows, among those that no template takes."""

    def __init__(self, columns: Sequence[str], sample: Sequence[Row], is_recognised: bool) -> None:
        """Under the user's own templates, only an outright "false" or "bad" is taken for a mark."""
        self._bad: dict[str, set[str]] = {}
        for column in (column for column in columns if fold(column) in _COLUMNS):
            seen = {_word(row.cells.get(column)) for row in sample} - {""}
            is_weight = "weight" in fold(column)
            is_binary = is_recognised and (is_weight or seen <= _BAD | _GOOD | _ZEROS | _ONES)
            # Among the names of many classes, "bad" is just another.
            self._bad[column] = _BAD | _ZEROS if is_binary else _BAD if seen <= _BAD | _GOOD else {"false"}
        self._media = [name for name in columns if is_recognised and MEDIA_NAME.fullmatch(fold(name))]

    def check_media(self, cells: Cells) -> list[str]:
        """Gives the columns that it took into account."""
        for column in self._media:
            if not is_blank(unpacked(cells.get(column))):
                raise BadRow(f'It has an image, a sound or a video, in "{column}". Only text is trained.')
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
    return cell_text(value)[:40].strip().lower().replace(" ", "_")
