"""Where each row of a token file came from, and what it asks and answers. It is kept in the same folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..records import Records, RecordWriter, to_json
from ..split import fingerprint

EXCERPT_CHARACTERS = 300
_ORIGIN = np.dtype(
    [
        ("row", "<i8"),
        # False where the row is not the run's own dataset's, so that its number means nothing there.
        ("own", "?"),
        # False for a thumbs-down.
        ("good", "?"),
        # Equal for equal texts. The prompt is all that comes before the last answer.
        ("prompt", "<u8"),
        ("answer", "<u8"),
    ]
)


class Origins:
    def __init__(self, folder: Path) -> None:
        """Empty for a folder that was prepared by a release that kept none."""
        file = folder / "origins.bin"
        self.table: NDArray[Any] = np.fromfile(file, _ORIGIN) if file.exists() else np.empty(0, _ORIGIN)
        self._excerpts = Records(folder / "excerpts")

    def excerpts(self, place: int) -> tuple[str, str]:
        """Of the last request, and of its answer."""
        ((_, (prompt, answer)),) = self._excerpts.page(place, 1)
        return prompt, answer


class OriginWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._excerpts = self.enter_context(RecordWriter(folder / "excerpts"))
        self._table = self.enter_context((folder / "origins.bin").open("wb"))

    def add(self, row: int, example: dict[str, Any], own: bool) -> None:
        """Once for each row of the token file, with the part of the example that it holds."""
        *before, last = example.get("messages") or [{"role": "assistant", "content": example["text"]}]
        asked = [[turn["role"], _said(turn).casefold()] for turn in before]
        keys = fingerprint(to_json([asked, example.get("tools")])), fingerprint(_said(last))
        self._table.write(np.array((row, own, example.get("label", True), *keys), _ORIGIN).tobytes())
        request = next((turn["content"] for turn in reversed(before) if turn["role"] == "user"), "")
        self._excerpts.add(self._excerpts.count, [excerpt(request), excerpt(_said(last))])


def excerpt(text: str) -> str:
    """Both ends of a long text: a template's standing words may fill either."""
    half = EXCERPT_CHARACTERS // 2
    return text if len(text) <= EXCERPT_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _said(turn: dict[str, Any]) -> str:
    """Without its spacing, its reasoning and its calls' ids, none of which makes it another answer."""
    calls = [to_json(call.get("function", call)) for call in turn.get("tool_calls") or ()]
    return " ".join([*(turn.get("content") or "").split(), *calls])
