"""What CSV files and workbooks share: finding the header, and naming the cells under it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from .. import limits
from ..examples.layouts import recognise
from ..examples.mapping import list_columns
from ..examples.proposals import USUAL_NAMES
from ..table import Row, Skip, fold

# A row's number and its cells.
Line = tuple[int, list[str]]
# Filled rows looked at to find the header, and how far down among them it may be.
SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
_MAX_NOTES = 10


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def known_header(sample: Sequence[Line]) -> int | None:
    """The position of a row that names the columns of a recognised layout."""
    for position, (_, cells) in enumerate(sample[:_MAX_TITLE_ROWS]):
        layout = recognise(cells)
        # One word, such as "Chat", may as well be a title or a cell.
        if layout and len(layout.parts) > 1 and all(len(name) < 20 for name in layout.parts.values()):
            return position
        if _is_names(cells) and all(filled(cells) >= filled(other) for _, other in sample):
            # The header has other names, and what follows it is data.
            return None
    return None


def find_header(sample: Sequence[Line]) -> int:
    """The header's position among the filled rows. A title above it is narrower than the table."""
    if (known := known_header(sample)) is not None:
        return known
    if recognise(sample[0][1]) and not (len(sample) > 1 and _is_names(sample[1][1])):
        return 0
    widths = Counter(filled(cells) for _, cells in sample)
    usual = max(widths, key=lambda width: (widths[width], width))
    candidates = range(min(len(sample) - 1, _MAX_TITLE_ROWS))
    return next((position for position in candidates if not _is_title(sample[position:], usual)), 0)


def choose_header(sample: Sequence[Line], notes: list[str]) -> Line:
    """Every table is taken to have one. The user is told unless it plainly is one."""
    position = find_header(sample)
    number, cells = sample[position]
    columns = zip(cells, *(below + [""] * len(cells) for _, below in sample[position + 1 :]), strict=False)
    if not (recognise(cells) or any(_is_heading(top, rest) for top, *rest in columns)):
        notes.append(
            f"Row {number} was taken for the header, and is not trained: {list_columns(cells, most=3)}. "
            "If it is an example, add a header row above it."
        )
    return number, cells


def _is_heading(top: str, column: list[str]) -> bool:
    """A usual name, a word above numbers, or much shorter than all that stands under it."""
    cells = [cell for cell in column if cell.strip()]
    if top in cells or not cells or not re.search(r"[^\W\d]", top):
        return False
    if fold(top) in USUAL_NAMES or all(re.fullmatch(r"[-\d.,% ]+", cell) for cell in cells):
        return True
    return len(top) < min(*map(len, cells), median(map(len, cells)) / 2)


def _is_title(rows: Sequence[Line], usual: int) -> bool:
    """Whether the first of these rows stands above a table whose rows fill `usual` cells."""
    (number, cells), (_, below) = rows[:2]
    # A data frame's index column has no name.
    width = filled(cells) + (not cells[0].strip() and bool(below[0].strip()))
    if usual == 1:
        return width == filled(below) == 1 and recognise(below) is not None
    if width <= usual / 2:
        return True
    for position, (later_number, later) in enumerate(rows[1:4], 1):
        if filled(later) >= usual:
            is_set_apart = later_number > number + position and len(" ".join(cells).split()) > 2 * width
            is_label = cells[0].rstrip().endswith(":") and not cells[-1].rstrip().endswith(":")
            return _is_names(later) and (width < usual or is_label or is_set_apart)
    return False


def _is_names(cells: Sequence[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(set(names)) == len(names) > 1 and all(
        re.fullmatch(r"[^\W\d][\w ()/-]{0,30}", n) for n in names
    )


def name_rows(header: Line, body: Iterable[Line | Skip], notes: list[str]) -> Iterator[Row | Skip]:
    header_number, header_cells = header
    names = _column_names(header_cells, notes)
    if header_number > 1:
        notes.append(f"The column names were taken from row {header_number}.")
    for line in body:
        if isinstance(line, Skip):
            yield line
            continue
        number, cells = line
        if number <= header_number or not filled(cells):
            continue
        if len(cells) == 1 < len(names) and cells[0] == "```":
            # The end of a code fence, around a table copied from a chat.
            continue
        if filled(cells[len(names) :]):
            yield Skip(
                number,
                "It has more cells than the header has names. Put quotes around a cell that holds "
                "the separator, or name the extra column.",
            )
        elif cells == header_cells and len(names) > 1:
            yield Skip(number, "It repeats the header.")
        else:
            yield Row(number, dict(zip(names, cells + [""] * len(names), strict=False)))


def _column_names(header: Sequence[str], notes: list[str]) -> list[str]:
    last = max(position for position, cell in enumerate(header) if cell.strip())
    limits.check_columns(last + 1)
    names: dict[str, None] = {}
    for position, cell in enumerate(header[: last + 1], 1):
        name = typed = " ".join(cell.split()) or f"column_{position}"
        while name in names:
            name += f"_{position}"
        if name != typed and len(notes) < _MAX_NOTES:
            notes.append(
                f'The name "{typed[:60]}" is repeated, so column {position} is called "{name[:70]}".'
            )
        names[name] = None
    return list(names)
