"""JSON and JSONL, read a row at a time, so that a large file streams and a bad row costs only itself."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any, TextIO

from ...errors import InputError
from .. import limits
from ..examples.layouts import recognise
from ..examples.messages import CONTENT_KEYS, is_conversation
from ..table import ZERO_BYTES, Row, Skip, cell_text

_BLOCK = 2**16
# Commas between rows are forgiven wherever they stand, as is the byte order mark of a joined file.
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_LAST_COMMA = re.compile(r",\s*[}\]]")
# Each comma before a closing bracket costs another try at its row. This many characters may be read again.
_PATIENCE = 2**27
# How a comment starts, or the code fence around something copied from a chat.
_REMARKS = ("/", "#", "`")


class _Decimal(float):
    """A number that remembers its spelling: 0.50 is not 0.5 to someone who typed it as an answer."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class _TooLarge(Exception):
    pass


class _ZeroBytes(ValueError):
    pass


class _NotWrapped(Exception):
    """The object holds no list of rows that could be streamed."""


class _Scanner:
    """A window on the text, from which the standard decoder takes one value at a time."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        # Data frames write a missing cell as NaN.
        self._decoder = json.JSONDecoder(parse_float=_Decimal, parse_constant=_constant, strict=False)
        self._window = ""
        self._position = 0
        self.line = 1
        # The spaces before the next value, or None if it does not start its line.
        self.indent: str | None = ""

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end."""
        while True:
            gap = _BETWEEN.match(self._window, self._position)
            assert gap is not None
            if "\n" in gap[0]:
                self.indent = gap[0].rpartition("\n")[2]
            self._advance(gap.end())
            character = self._window[self._position : self._position + 1]
            if character in _REMARKS and self.indent is not None:
                self.skip_to("")
            elif character or not self._widen():
                return character

    def step(self) -> None:
        self._advance(self._position + 1)
        self.indent = None

    def value(self, most: int | None = None) -> Any:
        """The next value, no longer than a row by default. On an error the scanner stays where it was."""
        if self._window.startswith("\0", self._position):
            raise _ZeroBytes
        patience = _PATIENCE
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                if (patience := patience - len(self._window)) > 0 and self._blank_last_comma(error.pos):
                    continue
                may_be_cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._window) - self._position > (most or limits.MAX_ROW_CHARACTERS):
                    raise _TooLarge from None
                line = self.line + self._window.count("\n", self._position, error.pos)
                if not (may_be_cut and self._widen()):
                    raise ValueError(f"{error.msg.removesuffix(' at')}, on line {line}") from None
            except RecursionError:
                raise limits.row_too_deep(self.line) from None
            else:
                # A number at the window's edge may have more digits.
                if end < len(self._window) or not self._widen():
                    self._advance(end)
                    self.indent = None
                    return value

    def skip_to(self, line_start: str) -> bool:
        """Move on to the next line that starts with the pattern. False if there is none."""
        pattern = re.compile(f"\n(?={line_start})")
        while not (found := pattern.search(self._window, self._position)):
            self._advance(max(self._position, len(self._window) - 256))
            if not self._widen():
                self._advance(len(self._window))
                return False
        self._advance(found.start())
        return True

    def _blank_last_comma(self, error_at: int) -> bool:
        comma = self._window.rfind(",", self._position, error_at + 1)
        found = _LAST_COMMA.match(self._window, comma) if comma >= 0 else None
        if found is None or found.end() <= error_at:
            return False
        self._window = f"{self._window[:comma]} {self._window[comma + 1 :]}"
        return True

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _widen(self) -> bool:
        if more := self._text.read(max(_BLOCK, len(self._window) - self._position)):
            self._window = self._window[self._position :] + more
            self._position = 0
        return bool(more)


def _constant(name: str) -> str | None:
    return None if name == "NaN" else name


def read(text: TextIO, notes: list[str]) -> Iterator[Row | Skip]:
    scanner = _Scanner(text)
    opening = scanner.peek()
    try:
        first, is_whole = scanner.value(), True
        is_alone = not scanner.peek()
    except (ValueError, _TooLarge) as error:
        first, is_whole = None, False
        is_alone = isinstance(error, _TooLarge) or not scanner.skip_to(r"\{" if opening != "[" else r"\[")
    text.seek(0)
    scanner = _Scanner(text)
    scanner.peek()
    if opening == "[" and not is_conversation(first) and (is_alone or isinstance(first, list)):
        values = _lists(scanner)
    elif opening == "{" and is_alone and is_whole:
        values = enumerate(_unwrap(first, notes), 1)
    elif opening == "{" and is_alone:
        values = _large_object(scanner, text, notes)
    else:
        values = _sequence(scanner)
    for number, value in values:
        if value != {}:
            yield _as_row(number, value)


def _sequence(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """Values one after another, numbered by their first line."""
    number = 0
    while scanner.peek():
        number, indent = max(number + 1, scanner.line), scanner.indent or ""
        try:
            value = scanner.value()
            line = scanner.line
            if scanner.peek() not in ("", "{", "[", "\0") and scanner.line == line:
                raise ValueError(f"Extra text follows the row, on line {line}")
            yield number, value
        except _TooLarge:
            raise limits.row_too_large(number) from None
        except ValueError as error:
            yield number, error
            # The inner lines of an indented row belong to it, but one space is only a slip of the hand.
            scanner.skip_to(rf"{indent} ?\{{|[^\s}}\]]")


def _lists(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """The items of a list, or of several joined into one file, numbered by their place."""
    number = 0
    while scanner.peek():
        if scanner.peek() == "\0" and not scanner.skip_to(r"\S"):
            yield number + 1, _ZeroBytes()
            return
        if scanner.peek() != "[":
            raise _broken(f"Extra text follows the list of rows, on line {scanner.line}")
        for value in _items(scanner):
            number += 1
            yield number, value


def _items(scanner: _Scanner) -> Iterator[Any]:
    scanner.step()
    number = 0
    while scanner.peek() != "]":
        number, indent = number + 1, scanner.indent
        try:
            yield scanner.value()
        except _TooLarge:
            raise limits.row_too_large(number) from None
        except ValueError as error:
            # Only indentation can tell where the next row starts.
            closing = rf"[ \t]{{0,{max(len(indent or '') - 1, 0)}}}\]"
            if indent is None or not scanner.skip_to(rf"{indent}\{{|{closing}"):
                raise _broken(str(error)) from None
            yield error
    scanner.step()


def _unwrap(document: dict[str, Any], notes: list[str]) -> list[Any]:
    """The rows in a file that is one object: under a key, by column, by id, or the object itself."""
    values = list(document.values())
    if not values or any(map(is_conversation, values)) or _is_example(document):
        return [document]
    lists = [key for key, value in document.items() if _is_rows(value)]
    if len(lists) > 1:
        raise _several_lists(lists)
    if lists:
        notes.append(f"The rows were taken from {json.dumps(lists[0])}.")
        return list(document[lists[0]])
    if document.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):  # A data frame's "split" form.
            return [
                dict(zip(map(cell_text, document["columns"]), row, strict=True)) for row in document["data"]
            ]
    if len(values) == 1 and isinstance(values[0], dict) and any(map(_is_rows, values[0].values())):
        return _unwrap(values[0], notes)
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for value in values for key in value):
            # A data frame's default: {"column": {"0": cell}}.
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    return [document]


def _is_example(document: dict[str, Any]) -> bool:
    """One row may hold a list of objects too, such as its tools."""
    layout = recognise(document) if len(document) <= limits.MAX_COLUMNS else None
    return layout is not None and any(isinstance(document[name], str) for name in layout.parts.values())


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _large_object(scanner: _Scanner, text: TextIO, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """A table by column or by id has to be decoded whole."""
    with suppress(_NotWrapped):
        yield from _stream_wrapped(scanner, notes)
        return
    text.seek(0)
    scanner = _Scanner(text)
    scanner.peek()
    try:
        document = scanner.value(limits.MAX_DOCUMENT_CHARACTERS)
    except _TooLarge:
        raise InputError(
            f"The file is one JSON object of over {limits.MAX_DOCUMENT_CHARACTERS:,} characters, which is "
            'the limit. Save it as JSONL, as with `to_json(orient="records", lines=True)`.'
        ) from None
    except ValueError as error:
        raise _broken(str(error)) from None
    if scanner.peek():
        raise limits.row_too_large(1)
    yield from enumerate(_unwrap(document, notes), 1)


def _stream_wrapped(scanner: _Scanner, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """The rows under a key of an object that is too large, or too damaged, to decode at once."""
    lists: list[str] = []
    scanner.step()
    try:
        for position in count():
            if scanner.peek() == "}":
                break
            if position > limits.MAX_COLUMNS and not lists:
                raise _NotWrapped
            key = cell_text(scanner.value())
            if scanner.peek() != ":":
                raise ValueError(f"Expecting ':', on line {scanner.line}")
            scanner.step()
            if (opening := scanner.peek()) != "[":
                try:
                    scanner.value()
                except _TooLarge:
                    raise (_NotWrapped if opening == "{" and not lists else _TooLarge) from None
                continue
            items = _items(scanner)
            first = next(items, None)
            if is_conversation([first]):
                raise _TooLarge if all(isinstance(item, dict) for item in items) else ValueError("A bad turn")
            if not isinstance(first, dict | ValueError):
                deque(items, maxlen=0)
                continue
            lists.append(key)
            if len(lists) > 1:
                raise _several_lists(lists)
            notes.append(f"The rows were taken from {json.dumps(key)}.")
            yield from enumerate(chain([first], items), 1)
        scanner.step()
        if scanner.peek():
            raise _TooLarge
        if not lists:
            raise _NotWrapped
    except _TooLarge:
        raise limits.row_too_large(1) from None
    except ValueError as error:
        raise _broken(str(error)) from None


def _several_lists(keys: list[str]) -> InputError:
    names = ", ".join(json.dumps(key) for key in keys[:5])
    return InputError(f"The file holds several lists of rows: {names}. Save the one to use on its own.")


def _broken(cause: str) -> InputError:
    return InputError(f"The file is not valid JSON: {cause}. Correct it, or copy it again if it is cut off.")


def _as_row(number: int, value: Any) -> Row | Skip:
    if isinstance(value, _ZeroBytes):
        return Skip(number, ZERO_BYTES)
    if isinstance(value, ValueError):
        return Skip(number, f"It is not valid JSON: {value}.")
    if is_conversation(value):
        return Row(number, {"messages": _as_typed(value)})
    if not isinstance(value, dict):
        return Skip(number, 'It is not a JSON object with named columns, such as {"text": "..."}.')
    limits.check_columns(len(value))
    return Row(number, {name: _as_typed(cell) for name, cell in value.items()})


def _as_typed(cell: Any) -> Any:
    if isinstance(cell, _Decimal):
        return cell.spelling
    if is_conversation(cell):
        for turn in (item for item in cell if isinstance(item, dict)):
            turn |= {key: turn[key].spelling for key in CONTENT_KEYS if isinstance(turn.get(key), _Decimal)}
    return cell_text(cell) if isinstance(cell, int) else cell
