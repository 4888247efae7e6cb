"""HTML files: the page's text as Markdown. Nothing in it is run, and nothing that it links to is fetched."""

import io
from collections.abc import Iterator
from typing import TextIO

from ...errors import InputError
from .. import limits
from ..passages import Block, prose_blocks
from . import prose

_NOT_CONTENT = "title, script, style, template, noscript, svg, nav, [role=navigation], [hidden], a.headerlink"


def read(text: TextIO, name: str) -> Iterator[Block]:
    from bs4 import BeautifulSoup
    from markdownify import ATX, MarkdownConverter

    markup = text.read(limits.MAX_HTML_BYTES + 1)
    limits.check_markup(name, len(markup), limits.MAX_HTML_BYTES)
    # lxml closes the tags that HTML lets authors leave open. It takes no broken character.
    page = BeautifulSoup(markup.encode(errors="replace"), "lxml", from_encoding="utf-8")
    for element in page.select(_NOT_CONTENT):
        element.extract()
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
