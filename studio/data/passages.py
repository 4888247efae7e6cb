"""A document's sections become passages: rows with the columns text, file, page and heading."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from ..errors import InputError
from .table import Row, TableFolder, cell_text, fold

# The `format` of a table of passages.
DOCUMENTS = "Documents"
LONGEST_PASSAGE = 2000
# Text is cut this much shorter, so that a heading or a last line need not be a passage of its own.
_SLACK = 200
# A section is split a part at a time, so that a file without headings is never held whole.
_LONGEST_PART = 200_000
_FRONT_MATTER = re.compile(r"---\n[\w-]+:.*\n(?:.+\n)*?---(?:\n|$)")
# A heading with a line under it, or a fence of code, in which there are none.
_UNDERLINED = re.compile(r"^ {0,3}(?:```|~~~)|(?:\A|(?<=\n\n))(\w.{0,150})\n(?:={3,}|-{3,}) *$", re.MULTILINE)
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")


@dataclass(frozen=True, slots=True)
class Block:
    """A paragraph or more, and where it stands."""

    text: str
    heading: str | None = None
    page: int | None = None


def passages(blocks: Iterable[Block], file: str) -> Iterator[Row]:
    """No passage crosses a heading or the end of a page."""
    number = 0
    for (heading, page), section in groupby(blocks, lambda block: (block.heading, block.page)):
        for part in _parts(section):
            for text in _split(part):
                number += 1
                yield Row(
                    number, {"text": text, "file": file, "page": page and str(page), "heading": heading}
                )


def passages_in(table: TableFolder, name: str) -> Iterator[Row]:
    """Any table of text as passages. `name` stands for the file where the rows name none."""
    columns = {fold(column): column for column in table.table.columns}
    if "text" not in columns:
        raise InputError(
            f"{name} has no column called `text`, so it holds no passages. "
            "Give documents, or rename the column that holds the text."
        )
    if table.table.format == DOCUMENTS:
        return iter(table)
    if table.table.format in ("Markdown", "Text"):
        return passages(prose_blocks(table, markdown=table.table.format == "Markdown"), name)
    return _rows_as_passages(table, columns, name)


def _rows_as_passages(table: TableFolder, columns: dict[str, str], name: str) -> Iterator[Row]:
    number = 0
    for row in table:
        cells = {key: cell_text(row.cells.get(column)) for key, column in columns.items()}
        place = {
            "file": cells.get("file") or name,
            "page": cells.get("page") or None,
            "heading": cells.get("heading") or cells.get("title") or None,
        }
        for text in _split(cells["text"]):
            number += 1
            yield Row(number, {"text": text, **place})


def prose_blocks(rows: Iterable[Row], markdown: bool) -> Iterator[Block]:
    """From the rows that `readers.prose` gives. A Markdown row begins with its headings."""
    heading: str | None = None
    for row in rows:
        text = cell_text(row.cells.get("text"))
        if not markdown:
            yield Block(text)
            continue
        if row.number == 1 and (settings := _FRONT_MATTER.match(text)):
            title = re.search(r"^title:(.*)", settings[0], re.MULTILINE)
            heading, text = _title(title[1].strip(" \"'")) if title else None, text[settings.end() :].lstrip()
        for line in filter(None, text.split("\n")):
            if not re.match(r"#{1,6}\s", line):
                break
            heading = _title(line)
        start, body, in_code = 0, 0, False
        for found in _UNDERLINED.finditer(text):
            if found[1] is None:
                in_code = not in_code
            elif not in_code:
                if text[body : found.start()].strip():
                    yield Block(text[start : found.start()].rstrip(), heading)
                    start = found.start()
                heading, body = _title(found[1]), found.end()
        yield Block(text[start:], heading)


def raised(text: str) -> str:
    """A superscript as plain text. Set level, 10³ would read 103."""
    return text.translate(_RAISED) if re.fullmatch(r"[-+−\d\s]+", text) else text


def _title(line: str) -> str | None:
    title = line.lstrip("#").strip()
    # Marks may close a heading too, but those of "C#" are part of it.
    bare = title.rstrip("#")
    return (bare.strip() if bare.endswith(" ") else title)[:LONGEST_PASSAGE] or None


def under_headings(paragraphs: Iterable[tuple[str, bool, int | None]]) -> Iterator[Block]:
    """From each paragraph's text, whether it is a heading, and its page. Headings join the text below."""
    heading, page, waiting = None, None, list[str]()
    for text, is_heading, page in paragraphs:
        waiting.append(text)
        if is_heading:
            heading = " ".join(text.split())
        else:
            yield Block("\n\n".join(waiting), heading, page)
            waiting = []
    if waiting:
        yield Block("\n\n".join(waiting), heading, page)


def _parts(section: Iterable[Block]) -> Iterator[str]:
    texts, size = list[str](), 0
    for block in section:
        texts.append(block.text)
        if (size := size + len(block.text)) > _LONGEST_PART:
            yield "\n\n".join(texts)
            texts, size = [], 0
    yield "\n\n".join(texts)


def _split(text: str) -> list[str]:
    """At paragraphs where it can be, else at sentences, else at words."""
    if len(text) <= LONGEST_PASSAGE:
        return [text.strip()] if text.strip() else []
    from semantic_text_splitter import TextSplitter

    # The splitter takes no broken character. The passages keep theirs, and are skipped with that reason.
    chunks = TextSplitter(LONGEST_PASSAGE - _SLACK).chunk_indices(text.encode(errors="replace").decode())
    spans: list[tuple[int, int]] = []
    for start, chunk in chunks:
        end = start + len(chunk)
        if spans and end - spans[-1][0] <= LONGEST_PASSAGE:
            start = spans.pop()[0]
        spans.append((start, end))
    return [text[start:end] for start, end in spans]
