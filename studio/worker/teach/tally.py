"""Counts what a generation keeps, drops and spends, and reckons from a trial what the whole will take."""

from typing import Any

from ...data.provenance import TEACHER_COLUMN
from ...data.split import fingerprint
from ...files import as_text
from ...protocol.generation import TRIED, Dropped, Estimate, GenerationReport
from ...protocol.specs import GenerateSpec
from .interface import CHARACTERS_PER_TOKEN, Drop, Maker, Topic
from .journal import JournalEntry

EXAMPLE_CHARACTERS = 400


class Tally:
    def __init__(self, spec: GenerateSpec, maker: Maker, total: int) -> None:
        self._spec, self._maker = spec, maker
        self.report = GenerationReport(teacher=spec.teacher, total=total)
        self._seen: set[int] = set()
        self.is_cut_short = False

    @property
    def tokens(self) -> int:
        return self.report.prompt_tokens + self.report.completion_tokens

    def drop(self, drop: Drop) -> None:
        dropped = self.report.dropped
        if not any(one.cause == drop.cause for one in dropped):
            example = as_text(drop.detail[:EXAMPLE_CHARACTERS])
            dropped.append(Dropped(cause=drop.cause, row=drop.row, example=example))
        next(one for one in dropped if one.cause == drop.cause).count += 1

    def add(self, topic: Topic, entries: list[JournalEntry], unanswered: list[Drop]) -> list[dict[str, Any]]:
        """The topic's rows."""
        report, kept = self.report, []
        report.done += 1
        for entry in entries:
            self._count_tokens(topic, entry)
        for one in [*unanswered, *(self._maker.rows(topic, entries) if entries else ())]:
            if isinstance(one, Drop):
                self.drop(one)
            elif (identity := fingerprint(one.identity)) in self._seen:
                self.drop(Drop(topic.row, "duplicate", one.identity))
            elif report.rows == self._spec.settings.max_rows and not self._spec.trial:
                self.is_cut_short = True
            else:
                self._seen.add(identity)
                report.rows += 1
                kept.append(one.cells | {TEACHER_COLUMN: report.teacher})
        report.first_rows += kept if self._spec.trial else kept[: TRIED - len(report.first_rows)]
        return kept

    def _count_tokens(self, topic: Topic, entry: JournalEntry) -> None:
        report, reply = self.report, entry.reply
        report.tokens_are_guessed |= not (reply.prompt_tokens and reply.completion_tokens)
        written = len(reply.text) + len(reply.reasoning or "")
        report.prompt_tokens += reply.prompt_tokens or topic.guessed_tokens
        report.completion_tokens += reply.completion_tokens or written // CHARACTERS_PER_TOKEN


def topics_within_caps(spec: GenerateSpec, so_far: GenerationReport) -> float:
    """How many of the prompts or passages the job will get to, at the rates so far."""
    settings, tokens = spec.settings, so_far.prompt_tokens + so_far.completion_tokens
    caps = ((settings.max_rows, so_far.rows), (settings.max_total_tokens, tokens))
    return min([so_far.total, *(cap * so_far.done / used for cap, used in caps if cap and used)])


def estimate(
    spec: GenerateSpec, trial: GenerationReport, entries: list[JournalEntry], length: float
) -> Estimate:
    """`length` is that of the source's mean prompt over the trial's."""
    sent = round(trial.prompt_tokens * length)
    scale = topics_within_caps(spec, trial.model_copy(update={"prompt_tokens": sent})) / trial.done
    busy, until = 0.0, 0.0
    for start, end in sorted((entry.asked_at, entry.asked_at + entry.seconds) for entry in entries):
        busy, until = busy + max(end - max(start, until), 0), max(until, end)
    at_once = max(1, min(spec.settings.at_once, len(entries) * scale))
    return Estimate(
        rows=round(trial.rows * scale),
        prompt_tokens=round(sent * scale),
        completion_tokens=round(trial.completion_tokens * scale),
        seconds=min(sum(entry.seconds for entry in entries) / at_once, busy) * scale,
        seconds_at_most=busy * scale,
    )
