"""Plain text, a row for each paragraph, and Markdown, a row for each section."""

import re
from collections.abc import Iterator
from typing import TextIO

from ..examples.prompts import look_like_prompts
from ..table import Row
from .decoding import lines

# A file without blank lines or headings still needs rows, so one this long ends at the next line break.
LONGEST_ROW = 20_000
_LINES_SAMPLED = 200


def is_list_of_prompts(opening: str) -> bool:
    """One to a line. Prompts of several lines, with blank lines between, are read as paragraphs."""
    sample = [line for line in opening.split("\n", _LINES_SAMPLED)[:_LINES_SAMPLED] if line.strip()]
    return look_like_prompts(sample)


def read_prompts(text: TextIO) -> Iterator[Row]:
    return (
        Row(number, {"prompt": line.strip()}) for number, line in enumerate(lines(text), 1) if line.strip()
    )


def read(text: TextIO, markdown: bool) -> Iterator[Row]:
    block: list[str] = []
    start = size = 0
    has_body = False
    fence = ""
    for number, line in enumerate(lines(text), 1):
        is_heading = markdown and not fence and bool(re.match(r"#{1,6}\s", line))
        ends_row = is_heading if markdown else not line.strip()
        if (ends_row and has_body) or size > LONGEST_ROW:
            yield Row(start, {"text": "".join(block).rstrip()})
            block, size, has_body = [], 0, False
        if markdown and (marks := re.match(r" {0,3}(`{3,}(?!.*`)|~{3,})", line)):
            fence = marks[1] if not fence else "" if marks[1].startswith(fence) else fence
        if block or line.strip():
            start = start if block else number
            block.append(line)
            size += len(line)
            has_body = has_body or (bool(line.strip()) and not is_heading)
    if block:
        yield Row(start, {"text": "".join(block).rstrip()})
