"""`data show`: a file's rows as the examples that they become."""

import json
import sys
from pathlib import Path
from typing import Any

from ..data.examples import Example, read_file, write_document
from ..data.mapping import Mapping
from ..data.samples import find_sample
from ..data.table import Skip
from .output import remark, say

EXAMPLES_SHOWN = 5
SKIPS_SHOWN = 20
CHARACTERS_SHOWN = 500


def show(file: Path, mapping: Mapping, as_json: bool) -> None:
    file = sample.path if (sample := find_sample(str(file))) else file
    if as_json:
        write_document(file, mapping, sys.stdout, remark)
        return
    examples, skipped = 0, 0
    first_skips: list[Skip] = []
    for item in read_file(file, mapping, remark):
        if isinstance(item, Example):
            examples += 1
            if examples <= EXAMPLES_SHOWN:
                _show_example(item)
        elif (skipped := skipped + 1) <= SKIPS_SHOWN:
            first_skips.append(item)
    for skip in first_skips:
        say(f"Row {skip.row:,} is skipped: {skip.reason}", "yellow")
    say(f"Examples: {examples:,}. Skipped rows: {skipped:,}. --json prints them all.", "bold")


def _show_example(example: Example) -> None:
    say(f"Row {example.row:,}", "bold")
    for part, value in example.data.items():
        if part == "messages":
            for message in value:
                for key, content in message.items():
                    if key != "role" and content:
                        _show_part(message["role"] + ("" if key == "content" else f" ({key})"), content)
        else:
            _show_part(part, value)
    say()


def _show_part(label: str, value: Any) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    cut = text[:CHARACTERS_SHOWN] + (" ..." if len(text) > CHARACTERS_SHOWN else "")
    say(f"  {label}: " + cut.replace("\n", "\n    "))
