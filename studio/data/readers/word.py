"""DOCX files: paragraphs and tables in their order, under the headings that their styles give."""

import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from ...errors import InputError
from .. import limits
from ..passages import Block, raised, under_headings
from ..wording import LEFT_OUT

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
# Text that Word does not show: deleted or moved while changes were tracked, or a drawing's second copy.
_NOT_SHOWN = (
    f"{_W}del",
    f"{_W}moveFrom",
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",
)
# What the body may hold that is not read, by the name of its element.
_NOT_READ = {
    "footnoteReference": "footnotes",
    "endnoteReference": "endnotes",
    "oMath": "equations",
    "relIds": "SmartArt diagrams",
    "chart": "charts",
    "altChunk": "inserted documents",
}
# Levels 0 to 8 are headings, and this one is body text.
_BODY_LEVEL = "9"


def read(stream: BinaryIO, name: str, notes: list[str]) -> Iterator[Block]:
    import docx

    try:
        _check(stream, name)
        document = docx.Document(stream)
        styles = {style.style_id for style in document.styles if _is_heading_style(style)}
    except InputError:
        raise
    except Exception:  # python-docx passes on whatever zipfile, zlib and lxml raise.
        raise InputError(f"{name} is a damaged Word file. Open it, and save it again as DOCX.") from None
    body = document.element.body
    for hidden in list(body.iter(*_NOT_SHOWN)):
        hidden.clear()
    if unread := [what for tag, what in _NOT_READ.items() if body.find(f".//{{*}}{tag}") is not None]:
        notes.append(f"{LEFT_OUT}the {' and '.join(unread)} of {name}. Save it as PDF to have them read.")
    # Word lays out its pages as it shows them, so the file has none.
    return under_headings((text, is_heading, None) for text, is_heading in _paragraphs(body, styles) if text)


def _check(stream: BinaryIO, name: str) -> None:
    with zipfile.ZipFile(stream) as archive:
        parts = archive.infolist()
        unpacked = sum(part.file_size for part in parts)
        markup = sum(part.file_size for part in parts if part.filename.startswith("word/document"))
        limits.check_expansion(stream.seek(0, 2), unpacked)
        if unpacked > limits.MAX_WORKBOOK_BYTES:
            size = limits.MAX_WORKBOOK_BYTES >> 30
            raise InputError(f"{name} decompresses to over the limit of {size} GB. Save it without pictures.")
        limits.check_markup(name, markup, limits.MAX_WORD_MARKUP_BYTES)
        if b"purl.oclc.org/ooxml" in archive.read("_rels/.rels"):
            raise InputError(f"{name} is a Strict Open XML file. Save it as an ordinary Word document.")


def _is_heading_style(style: Any) -> bool:
    """Built-in styles are stored under their English names, whatever Word's language."""
    for _ in range(limits.MAX_NESTING):
        if style is None:
            break
        if (level := style.element.find(f"{_W}pPr/{_W}outlineLvl")) is not None:
            return bool(level.get(f"{_W}val") != _BODY_LEVEL)
        if (style.name or "").lower().startswith(("heading", "title")):
            return True
        style = getattr(style, "base_style", None)
    return False


def _paragraphs(parent: Any, heading_styles: set[str]) -> Iterator[tuple[str, bool]]:
    """python-docx's own walk passes over content controls, text boxes and tracked insertions."""
    drop_cap = ""
    for element in parent:
        if element.tag == f"{_W}p":
            text, drop_cap = drop_cap + _text(element), ""
            # A large first letter is a paragraph of its own.
            if element.find(f"{_W}pPr/{_W}framePr[@{_W}dropCap]") is not None and len(text) == 1:
                drop_cap = text
                continue
            is_heading = element.style in heading_styles or element.xpath("w:pPr/w:outlineLvl[@w:val<9]")
            in_list = element.xpath("w:pPr/w:numPr") or (element.style or "").startswith("ListBullet")
            yield f"- {text}" if text and in_list and not is_heading else text, bool(is_heading)
        elif element.tag == f"{_W}tbl":
            rows = (" | ".join(map(_cell, _within(row, "tc"))) for row in _within(element, "tr"))
            yield "\n".join(row for row in rows if row.strip(" |")), False
        else:
            yield from _paragraphs(element, heading_styles)


def _within(parent: Any, tag: str) -> Iterator[Any]:
    for element in parent:
        yield from [element] if element.tag == _W + tag else _within(element, tag)


def _cell(cell: Any) -> str:
    return " ".join(text for text, _ in _paragraphs(cell, set()) if text)


def _text(paragraph: Any) -> str:
    boxes = ("\n" + _cell(box) for box in _within(paragraph, "txbxContent"))
    return ("".join(map(_run, _within(paragraph, "r"))) + "".join(boxes)).strip()


def _run(run: Any) -> str:
    hidden = run.find(f"{_W}rPr/{_W}vanish")
    if hidden is not None and hidden.get(f"{_W}val") not in ("0", "false", "off"):
        return ""
    # Words with their pronunciation above them are runs within the run.
    text = str(run.text) + "".join(map(_run, run.iterfind(f"{_W}ruby/{_W}rubyBase/{_W}r")))
    return text if run.find(f"{_W}rPr/{_W}vertAlign[@{_W}val='superscript']") is None else raised(text)
