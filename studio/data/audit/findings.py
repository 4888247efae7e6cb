"""The rows of each finding, on disk, and what it tells the user."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from ...tasks import FEEDBACK_TASK
from ..records import RecordWriter
from .offers import Offer
from .report import MIXED, Finding, FindingKind, Source, finding_key, source_title

_WORDING: dict[FindingKind, tuple[str, str]] = {
    "unreadable": ("Rows that cannot be read", "They are skipped. Correct them in the file."),
    "unusable": (
        "Rows with nothing to learn",
        "They are skipped. Correct them, or check which columns are used.",
    ),
    "no_image": ("Rows whose image is missing or unreadable", "They are skipped."),
    "thumbs_down": (
        "Answers that are marked as bad",
        "They are skipped, so only the good ones are learnt. KTO also learns to avoid these.",
    ),
    "refused": (
        "Rows that the chat template refuses",
        "They are skipped. Correct them, or choose a chat template that takes them.",
    ),
    "control_tokens": (
        "Rows that spell out a control token",
        "They are skipped, because the model would take the text for the start or end of a turn. Remove it, "
        "or list it under the special tokens if you mean it.",
    ),
    "lost": (
        "Answers lost to the maximum length",
        "They start after the cut, so nothing of them is trained. Raise the maximum length.",
    ),
    "cut": (
        "Answers cut off",
        "Their ends and their stop tokens are not trained. Raise the maximum length.",
    ),
    "long_prompt": (
        "Prompts over the maximum length",
        "They are skipped, because half a prompt asks for something else. Raise the maximum length.",
    ),
    "altered": (
        "Text that the tokenizer changes",
        "The rows are trained as changed. Correct the text, or choose a model whose tokenizer can spell it.",
    ),
    "tools_left_out": (
        "Tools that the model is not shown",
        "The chat template has no place for them, so the model learns to call tools that it cannot see. "
        "The rows are still trained.",
    ),
    "text_left_out": (
        "Text that the chat template leaves out",
        "The rows are trained without it.",
    ),
    "reasoning_dropped": (
        "Reasoning that is not trained",
        "Thinking is off, or the chat template has no place for it. The answers are still trained.",
    ),
    "unused_columns": (
        "Columns that are not used",
        "The rows are trained without them. To use a column, name it in a template.",
    ),
    "context_reasoning": (
        "Reasoning in turns that are not trained",
        "The chat template shows an earlier answer without its reasoning, as it will when the model is used.",
    ),
    "trailing": (
        "Turns after the last answer",
        "No trained answer follows them, so the model never reads them. The rest of each row is trained.",
    ),
    "overlap": (
        "Prompts that are also trained on",
        "They make the model look better than it is. Remove them from one of the two files.",
    ),
    "duplicate": ("Duplicate rows", "They are kept, so they count more than once."),
    "split": (
        "Rows trained as several sequences",
        "A long text goes on in further sequences. A conversation is trained turn by turn where the template "
        "shows earlier turns differently from the last, or they are split into other tokens.",
    ),
}
_HARMLESS = ("context_reasoning", "trailing", "duplicate", "split")
_OF_LENGTH = ("lost", "cut", "long_prompt")
# The others' reasons only repeat the title, or differ for every row.
_WITH_REASONS = (
    *("unreadable", "unusable", "no_image", "thumbs_down", "refused"),
    *("control_tokens", "altered", "text_left_out"),
)
_ROWS_NAMED = 20
_REASONS_NAMED = 3


class Findings:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder = folder
        self._files = files
        self._writers: dict[tuple[FindingKind, Source], RecordWriter] = {}
        self._findings: dict[tuple[FindingKind, Source], Finding] = {}
        # Why rows were skipped, for when none is left.
        self.skip_reasons: dict[Source, Counter[str]] = {name: Counter() for name in get_args(Source)}

    def add(self, kind: FindingKind, source: Source, row: int, reason: str, excerpt: str) -> None:
        if (kind, source) not in self._writers:
            writer = RecordWriter(self._folder / finding_key(kind, source))
            self._writers[kind, source] = self._files.enter_context(writer)
            title, detail = _WORDING[kind]
            title += f" ({source_title(source)})" * (source in MIXED)
            self._findings[kind, source] = Finding(
                kind=kind,
                source=source,
                count=0,
                title=title + " (evaluation file)" * (source == "evaluation"),
                detail=detail,
                level="info" if kind in _HARMLESS else "warning",
            )
        self._writers[kind, source].add(row, [reason, excerpt])
        finding = self._findings[kind, source]
        finding.count += 1
        if finding.count <= _ROWS_NAMED:
            finding.rows.append(row)
        if kind in _WITH_REASONS and len(finding.reasons) < _REASONS_NAMED and reason not in finding.reasons:
            finding.reasons.append(reason)

    def explain(self, kind: FindingKind, source: Source, reasons: list[str]) -> None:
        """Reasons that are known only once every row is read."""
        if finding := self._findings.get((kind, source)):
            finding.reasons = reasons

    def summarise(
        self, longer: int | None, thinking: bool | None, offer: Offer | None = None
    ) -> list[Finding]:
        """`longer` is a maximum length that would cut less, if the model allows one."""
        order = ((kind, source) for source in self.skip_reasons for kind in _WORDING)
        findings = [self._findings[key].model_copy() for key in order if key in self._findings]
        for finding in findings:
            if finding.kind in _OF_LENGTH and longer:
                finding.fix = {"max_length": longer}
            elif finding.kind in _OF_LENGTH:
                shorten = "The model takes no more tokens, so shorten the rows."
                finding.detail = finding.detail.replace("Raise the maximum length.", shorten)
            elif finding.kind == "thumbs_down" and finding.source == "dataset":
                finding.fix = {"task": FEEDBACK_TASK}
            elif finding.kind == "reasoning_dropped" and thinking is False:
                finding.fix = {"thinking": True}
            elif offer and finding.kind in offer.mends:
                finding.fix = {"chat_template": offer.name}
                finding.detail += f" {offer.advice}"
        return findings
