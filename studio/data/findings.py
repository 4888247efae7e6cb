"""The audit's findings: the rows of each, on disk, and what it tells the user."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from .audit import Finding, FindingKind, Source, finding_key
from .records import RecordWriter

_WORDING: dict[FindingKind, tuple[Literal["info", "warning"], str, str]] = {
    "unreadable": ("warning", "Rows that cannot be read", "They are skipped. Correct them in the file."),
    "unusable": (
        "warning",
        "Rows with nothing to learn",
        "They are skipped. Correct them, or check which columns are used.",
    ),
    "refused": (
        "warning",
        "Rows that the chat template refuses",
        "They are skipped. Correct them, or choose a model whose template takes them.",
    ),
    "control_tokens": (
        "warning",
        "Rows that spell out a control token",
        "They are skipped, because the model would take the text for the start or end of a turn. Remove it, "
        "or list it under the special tokens if you mean it.",
    ),
    "lost": (
        "warning",
        "Answers lost to the maximum length",
        "They start after the cut, so nothing of them is trained. Raise the maximum length.",
    ),
    "cut": (
        "warning",
        "Answers cut off",
        "Their ends and their stop tokens are not trained. Raise the maximum length.",
    ),
    "long_prompt": (
        "warning",
        "Prompts over the maximum length",
        "They are skipped, because half a prompt asks for something else. Raise the maximum length.",
    ),
    "reasoning_dropped": (
        "warning",
        "Reasoning that is not trained",
        "Thinking is off, or the chat template has no place for it. The answers are still trained.",
    ),
    "overlap": (
        "warning",
        "Prompts that are also trained on",
        "They make the model look better than it is. Remove them from one of the two files.",
    ),
    "duplicate": ("info", "Duplicate rows", "They are kept, so they count more than once."),
    "split": (
        "info",
        "Rows trained as several sequences",
        "A long text goes on in further sequences. A conversation is trained turn by turn where the template "
        "shows earlier turns differently from the last.",
    ),
}
_OF_LENGTH = ("lost", "cut", "long_prompt")


class Findings:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder = folder
        self._files = files
        self._writers: dict[tuple[FindingKind, Source], RecordWriter] = {}
        # Why rows were skipped, for when none is left.
        self.skip_reasons: dict[Source, Counter[str]] = {"dataset": Counter(), "evaluation": Counter()}

    def add(self, kind: FindingKind, source: Source, row: int, reason: str, excerpt: str) -> None:
        if (kind, source) not in self._writers:
            writer = RecordWriter(self._folder / finding_key(kind, source))
            self._writers[kind, source] = self._files.enter_context(writer)
        self._writers[kind, source].add(row, [reason, excerpt])

    def summarise(self, longer: int | None, thinking: bool | None) -> list[Finding]:
        """`longer` is a maximum length that would cut less, if the model allows one."""
        findings = []
        for source in self.skip_reasons:
            for kind, (level, title, detail) in _WORDING.items():
                if (writer := self._writers.get((kind, source))) is None:
                    continue
                finding = Finding(
                    kind=kind, source=source, count=writer.count, title=title, detail=detail, level=level
                )
                if source == "evaluation":
                    finding.title += " (evaluation file)"
                if kind in _OF_LENGTH and longer:
                    finding.fix = {"max_length": longer}
                elif kind in _OF_LENGTH:
                    shorten = "The model takes no more tokens, so shorten the rows."
                    finding.detail = detail.replace("Raise the maximum length.", shorten)
                elif kind == "reasoning_dropped" and thinking is False:
                    finding.fix = {"thinking": True}
                findings.append(finding)
        return findings
