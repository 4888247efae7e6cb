"""PDF files: the text of each page, under the headings that the bookmarks or the type sizes give."""

import ctypes
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, BinaryIO

from ...errors import InputError
from .. import limits
from ..passages import Block, under_headings
from ..wording import LEFT_OUT
from . import right_to_left

_LONGEST_HEADING = 150
_LONGEST_LINE = 1000
# A scanner's stamp or a page number is no longer than this, on a picture that covers this much of its page.
_LONGEST_STAMP, _COVERED = 60, 0.7
# A heading's type is at least this much larger than the body's.
_HEADING_SCALE = 1.15
# Pages whose type sizes are counted first, since a cover has no body text.
_PAGES_SAMPLED = 8
# PDFium puts these where a hyphen broke a word at the end of a line.
_BREAKS_IN_WORDS = dict.fromkeys(map(ord, "\x02\ufffe\xad"))
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
# What a font without a table of its characters gives.
_NO_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ue000-\uf8ff\ufffd]")
_NUMBER_AT_MOST = re.compile(r"\d{0,4}|[ivx]{1,6}")
_RUNNING_HEAD = re.compile(r".{0,100}[^.!?。]")
_LIST_ITEM = re.compile(r"[•◦▪‣*–-]\s|\d{1,3}[.)]\s")


@dataclass(frozen=True, slots=True)
class _Line:
    text: str
    size: float


def count_pages(stream: BinaryIO) -> int:
    """0 for a file that does not open. Reading it says why."""
    try:
        with _open(stream, "") as document:
            return len(document)
    except InputError:
        return 0


def read(
    stream: BinaryIO, name: str, notes: list[str], at_page: Callable[[int, int], None]
) -> Iterator[Block]:
    with _open(stream, name) as document:
        limits.check_pages(len(document))
        yield from under_headings(_paragraphs(document, name, notes, at_page))


def _open(stream: BinaryIO, name: str) -> Any:
    import pypdfium2

    try:
        return pypdfium2.PdfDocument(stream)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is encrypted. Save a copy without its password.") from None
        raise InputError(f"{name} is a damaged or cut-off PDF. Copy or export it again.") from None


def _paragraphs(
    document: Any, name: str, notes: list[str], at_page: Callable[[int, int], None]
) -> Iterator[tuple[str, bool, int]]:
    count, bookmarks = len(document), _bookmarks(document)
    sizes = Counter[float]()
    for index in range(0, count, max(count // _PAGES_SAMPLED, 1)):
        for line in _read_page(document, index)[0]:
            sizes[line.size] += len(line.text)
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    unread: dict[str, list[int]] = defaultdict(list)
    has_text = False
    for index in range(count):
        at_page(index, count)
        lines, problem = _read_page(document, index)
        if problem:
            unread[problem].append(index + 1)
        has_text = has_text or bool(lines)
        paragraphs = list(_join_lines(lines, body_size or math.inf, bookmarks.get(index, set())))
        # A running head above a heading goes with what follows, or it would be a passage by itself.
        if len(paragraphs) > 1 and _RUNNING_HEAD.fullmatch(paragraphs[0][0]) and paragraphs[1][1]:
            paragraphs[0] = paragraphs[0][0], True
        for text, is_heading in paragraphs:
            yield text, is_heading, index + 1
    if not has_text:
        raise InputError(f"{name} {next(iter(unread), 'has no text. Check that it is the right file.')}")
    for problem, pages in unread.items():
        notes.append(f"{LEFT_OUT}a part of {name} ({_spans(pages)}) {problem}")


def _bookmarks(document: Any) -> dict[int, set[str]]:
    """The titles that point to each page."""
    titles = defaultdict(set)
    for bookmark in document.get_toc():
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            titles[index].add(_letters(bookmark.get_title()))
    return titles


def _letters(text: str) -> str:
    """A heading is often numbered where its bookmark is not."""
    return "".join(filter(str.isalpha, text)).casefold()


def _read_page(document: Any, index: int) -> tuple[list[_Line], str | None]:
    """Its lines, or what is wrong with it. A page that is blank but for its number has neither."""
    import pypdfium2

    try:
        with closing(document[index]) as page, closing(page.get_textpage()) as characters:
            text = characters.get_text_range(errors="replace")
            is_blank = bool(_NUMBER_AT_MOST.fullmatch(text.strip()))
            if len(text.strip()) <= _LONGEST_STAMP and _has_picture(page, 0 if is_blank else _COVERED):
                return [], "is scanned: it has pictures and no text. Run OCR on it first."
            if is_blank:
                return [], None
            if len(_NO_CHARACTER.findall(text)) > 0.3 * len(text):
                return [], "has fonts that do not say which letters they show. Run OCR on it first."
            return list(_lines(characters, text)), None
    except pypdfium2.PdfiumError:
        return [], "is damaged. Copy or export it again."


def _has_picture(page: Any, share: float) -> bool:
    """One that covers at least this share of the page."""
    from pypdfium2 import raw

    width, height = page.get_size()
    boxes = (picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    return any((right - left) * (top - low) >= share * width * height for left, low, right, top in boxes)


def _lines(characters: Any, text: str) -> Iterator[_Line]:
    from pypdfium2 import raw

    matrix = raw.FS_MATRIX()

    def size_at(place: int) -> float:
        index = raw.FPDFText_GetCharIndexFromTextIndex(characters, place)
        # Many programs set type of size 1, and scale it.
        raw.FPDFText_GetMatrix(characters, index, ctypes.byref(matrix))
        return round(float(raw.FPDFText_GetFontSize(characters, index)) * math.hypot(matrix.c, matrix.d), 1)

    start, from_the_right = 0, right_to_left.is_mostly(text)
    for line in text.split("\r\n"):
        if plain := _plain(line):
            # The smaller of the two ends: a large first letter makes no heading.
            first, last = len(line) - len(line.lstrip()), len(line.rstrip()) - 1
            size = min(size_at(start + first), size_at(start + last))
            is_level = matrix.a > 100 * abs(matrix.b)
            if (
                is_level
                and right_to_left.LETTERS.search(line)
                and (glyphs := _glyphs(characters, line, start))
            ):
                plain = _plain(right_to_left.in_reading_order(glyphs, size, from_the_right)) or plain
            yield _Line(plain, size)
        # PDFium counts in UTF-16.
        start += len(line.encode("utf-16-le")) // 2 + 2


def _plain(line: str) -> str:
    return _NO_CHARACTER.sub("", line.translate(_BREAKS_IN_WORDS | _LIGATURES)).strip()


def _glyphs(characters: Any, line: str, start: int) -> list[right_to_left.Glyph]:
    from pypdfium2 import raw

    # Two lines that PDFium has joined at a hyphen would interleave.
    if len(line) > _LONGEST_LINE or "\x02" in line or "\ufffe" in line:
        return []
    glyphs, box = list[right_to_left.Glyph](), raw.FS_RECTF()
    for letter in line:
        index = raw.FPDFText_GetCharIndexFromTextIndex(characters, start)
        if not raw.FPDFText_GetLooseCharBox(characters, index, box):
            return []
        glyphs.append(right_to_left.Glyph(letter, box.left, box.right))
        start += 1 + (letter > "\uffff")
    return glyphs


def _join_lines(lines: list[_Line], body_size: float, titles: set[str]) -> Iterator[tuple[str, bool]]:
    """Paragraphs, and whether each is a heading. A line that fills the measure goes on in the next."""
    lengths = sorted(len(line.text) for line in lines)
    full = max(0.8 * lengths[len(lengths) * 3 // 4], 25) if lines else 0
    text, was_heading, before = "", False, _Line("", 0)
    for line in lines:
        letters = _letters(line.text) if len(line.text) <= _LONGEST_HEADING else ""
        is_heading = bool(letters) and (line.size >= body_size * _HEADING_SCALE or letters in titles)
        wraps = is_heading and line.size == before.size and len(text) + len(line.text) < _LONGEST_HEADING
        if text and (is_heading != was_heading or (is_heading and not wraps)):
            yield text, was_heading
            text = ""
        if not text:
            text = line.text
        elif is_heading or (len(before.text) >= full and not _LIST_ITEM.match(line.text)):
            # Chinese and Japanese have no spaces between their words.
            text += ("" if "\u3000" <= text[-1] <= "\u9fff" else " ") + line.text
        else:
            text += "\n" + line.text
        was_heading, before = is_heading, line
    if text:
        yield text, was_heading


def _spans(pages: list[int]) -> str:
    """As in "pages 2, 5 to 9"."""
    spans: list[list[int]] = []
    for page in pages:
        if spans and spans[-1][-1] == page - 1:
            spans[-1][1:] = [page]
        else:
            spans.append([page])
    return ("page " if len(pages) == 1 else "pages ") + ", ".join(" to ".join(map(str, s)) for s in spans)
