"""HTML files: the page's text as Markdown. Nothing in it is run, and nothing that it links to is fetched."""

import io
from collections.abc import Iterator
from typing import Any, TextIO

from ...errors import InputError
from .. import limits
from ..passages import Block, prose_blocks, raised
from . import prose

# `rt` and `rp` say how to pronounce a word, in the middle of it.
_NOT_CONTENT = (
    "title, script, style, template, noscript, svg, nav, [role=navigation], [hidden], a.headerlink, rt, rp"
)
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")


def read(text: TextIO, name: str) -> Iterator[Block]:
    from bs4 import BeautifulSoup
    from markdownify import ATX, MarkdownConverter

    markup = text.read(limits.MAX_HTML_BYTES + 1)
    limits.check_markup(name, len(markup), limits.MAX_HTML_BYTES)
    # lxml closes the tags that HTML lets authors leave open. It takes no broken character.
    page = BeautifulSoup(markup.encode(errors="replace"), "lxml", from_encoding="utf-8")
    for element in page.select(_NOT_CONTENT):
        element.extract()
    _simplify(page)
    converter = MarkdownConverter(
        heading_style=ATX,
        bullets="-",
        strip=["a", "img"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    try:
        markdown = converter.convert_soup(page)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be read. Save it as PDF or as text.") from None
    return prose_blocks(prose.read(io.StringIO(markdown), markdown=True), markdown=True)


def _simplify(page: Any) -> None:
    for superscript in page.find_all("sup"):
        for text in superscript.find_all(string=True):
            text.replace_with(raised(text))
    for heading in page.find_all(_HEADINGS):
        for emphasis in heading.find_all(("b", "strong", "i", "em")):
            emphasis.unwrap()
        # A table with a heading in a cell lays out the page. As Markdown, each cell would be one line.
        while (cell := heading.find_parent("td")) and (table := cell.find_parent("table")):
            parts = table.find_all(("thead", "tbody", "tfoot", "tr", "th", "td"))
            for part in [table, *(part for part in parts if part.find_parent("table") is table)]:
                part.name = "div"
