"""From an exchange with a model back to a row, as far as a dataset's layout and templates allow."""

import re
from collections.abc import Sequence

from ..table import Cells, TableFolder
from .mapper import Mapper
from .mapping import Mapping, MappingError, Template
from .messages import Message

# Characters for private use, which no template holds.
_MARKED = re.compile("\ue000([0-9]+)\ue001")


def cells_for(table: TableFolder, mapping: Mapping, messages: Sequence[Message]) -> Cells:
    """The cells that the mapping would read as these messages. Those that cannot be told are left out."""
    try:
        layout = Mapper(table, mapping).layout
    except MappingError:
        return {}
    if "conversation" in layout.parts:
        return {layout.parts["conversation"]: list(messages)}
    last = {message["role"]: message["content"] for message in messages}
    texts = {"system": last.get("system"), "prompt": last.get("user"), "answer": last.get("assistant")}
    # A reply that is being corrected is the worse of a pair.
    texts |= {"rejected": texts["answer"]} | (
        {} if "answer" in layout.parts else {"reference": texts["answer"]}
    )
    cells: Cells = {}
    for part, text in texts.items():
        if text and (source := getattr(mapping, part, None)):
            cells |= _unfill(Template(part, source, table.table.columns), text, table.table.columns)
        elif text and part in layout.parts:
            cells[layout.parts[part]] = text
    return cells


def _unfill(template: Template, text: str, columns: Sequence[str]) -> Cells:
    marked = template.fill({column: f"\ue000{place}\ue001" for place, column in enumerate(columns)})
    pieces = _MARKED.split(marked)
    (opening, *endings), names = pieces[::2], [columns[int(place)] for place in pieces[1::2]]
    if not names:
        return {}
    # Someone who chats often types the question alone, without the template's words around it.
    bare = {names[0]: text} if len(names) == 1 else {}
    if not (text.startswith(opening) and text.endswith(endings[-1])):
        return bare
    rest, cells = text.removeprefix(opening).removesuffix(endings[-1]), {}
    for name, between in zip(names[:-1], endings, strict=False):
        if not between or between not in rest:
            return {}
        cells[name], _, rest = rest.partition(between)
    return cells | {names[-1]: rest}
