"""The answers of a run or an evaluation: reading, filtering and searching them, and writing them out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from ..data.downloading import csv_lines
from ..data.records import Records
from ..data.table import cell_text, texts_in
from ..errors import ConflictError, NotFoundError
from ..files import as_text
from ..grading.conclusion import ACCURACIES
from ..grading.graders import GradedPrompt
from ..grading.pairing import pair_answers
from ..protocol.verdict import ANSWERS, Answer, AnsweredRow, Verdict, answered_rows
from ..store.database import Store
from ..store.tables import Evaluation, Run
from .runs import find_run

AnswerFormat = Literal["csv", "jsonl"]
RIGHT_OR_WRONG = {True: "right", False: "wrong", None: ""}


class AnswerPage(BaseModel):
    # Of the answers that the filters let through.
    total: int
    answers: list[AnsweredRow]


@dataclass(frozen=True)
class AnswerFilter:
    """All that are given must hold. They are about the tuned model's answer."""

    wrong: bool = False
    change: Literal["", "better", "worse", "same"] = ""
    # The label that is expected, and the one that was given.
    label: str = ""
    given: str = ""
    no_label: bool = False
    # A key of the JSON, or an argument of the call, that is wrong.
    field: str = ""
    # Text in the conversation or in any answer, in any case.
    q: str = ""

    @property
    def query(self) -> dict[str, str]:
        return {name: "true" if value is True else value for name, value in vars(self).items() if value}

    def admits(self, row: AnsweredRow) -> bool:
        answer, wanted = row.tuned, self.q.strip().casefold()
        return (
            (not self.wrong or answer.right is False)
            and self.change in ("", row.change)
            and self.label in ("", row.label)
            and self.given in ("", answer.label)
            and (not self.no_label or (row.label is not None and answer.label is None))
            and self.field in ("", *answer.wrong_fields)
            and (not wanted or any(wanted in text.casefold() for text in _texts(row)))
        )


EVERY_ANSWER = AnswerFilter()


def _texts(row: AnsweredRow) -> Iterator[str]:
    yield from (row.reference, row.tuned.text, row.base.text)
    yield from texts_in([[turn.get("content"), turn.get("tool_calls")] for turn in row.messages])


@dataclass(frozen=True)
class StoredAnswers:
    """Read as they are needed, since an evaluation may have answered a large file."""

    folder: Path
    # With the folder, tells a cache that these are the same answers.
    written_at: int = 0

    def __iter__(self) -> Iterator[AnsweredRow]:
        return (AnsweredRow.model_validate_json(line) for _, line in Records(self.folder / ANSWERS).lines())


@dataclass(frozen=True)
class _WrongFirst:
    rows: Iterable[AnsweredRow]

    def __iter__(self) -> Iterator[AnsweredRow]:
        return (row for wrong in (True, False) for row in self.rows if (row.tuned.right is False) == wrong)


@dataclass(frozen=True)
class AnswerSet:
    # Whose answers `tuned` holds.
    run: Run
    job: Run | Evaluation
    verdict: Verdict
    # Regressions first, as the routes promise.
    rows: Iterable[AnsweredRow]
    # They were stored before rows were marked right or wrong.
    marked_now: bool = False

    @property
    def dataset_id(self) -> str:
        """Of the dataset that the rows' numbers are in."""
        return (self.run.eval_dataset_id if isinstance(self.job, Run) else None) or self.job.dataset_id

    def wrong_first(self) -> Self:
        """The order for people to read. Where a score only says right or wrong, it is the stored one."""
        if not self.marked_now and (self.verdict.measure in ACCURACIES or not self.verdict.wrong):
            return self
        return replace(self, rows=_WrongFirst(self.rows))

    def matching(self, wanted: AnswerFilter) -> Iterator[AnsweredRow]:
        return filter(wanted.admits, self.rows)

    def page(self, wanted: AnswerFilter, offset: int, limit: int) -> AnswerPage:
        if wanted == EVERY_ANSWER and isinstance(self.rows, StoredAnswers):
            total = self.verdict.answered
            return AnswerPage(total=total, answers=answered_rows(self.rows.folder, offset, min(limit, total)))
        page = AnswerPage(total=0, answers=[])
        for row in self.matching(wanted):
            if offset <= page.total < offset + limit:
                page.answers.append(row)
            page.total += 1
        return page


def job_named(store: Store, run_or_scoring_id: str) -> tuple[Run, Run | Evaluation]:
    with store.read() as session:
        evaluation = session.get(Evaluation, as_text(run_or_scoring_id))
        run = find_run(session, evaluation.run_id if evaluation else run_or_scoring_id)
    return run, evaluation or run


def open_answers(store: Store, run_or_scoring_id: str) -> AnswerSet:
    run, job = job_named(store, run_or_scoring_id)
    if job.verdict is None:
        if job is run:
            raise ConflictError(f"{run.name} has no verdict. Once it has finished, score it on a dataset.")
        raise ConflictError(f"The scoring {job.id} has no verdict. Wait for it, or score the run again.")
    if not job.verdict.answered:
        return AnswerSet(run, job, job.verdict, ())
    folder = store.folder(job).path
    try:
        (_, first), *_ = Records(folder / ANSWERS).page(0, 1)
        rows = StoredAnswers(folder, (folder / ANSWERS).with_suffix(".jsonl").stat().st_mtime_ns)
    except (ValueError, FileNotFoundError):
        raise NotFoundError("The answers are gone from the job's folder. Score the run again.") from None
    if "right" in first["tuned"]:
        return AnswerSet(run, job, job.verdict, rows)
    return AnswerSet(run, job, job.verdict, _marked(rows, job.verdict.measure == "reward"), marked_now=True)


@lru_cache(maxsize=2)
def _marked(stored: StoredAnswers, by_reward: bool) -> list[AnsweredRow]:
    """Their scores and their order stay as the verdict has them."""
    rows = list(stored)
    # The place stands for the row's number, to find each again after they are sorted.
    questions = [GradedPrompt(place, row.messages, row.reference) for place, row in enumerate(rows)]
    sides = [row.base for row in rows], [row.tuned for row in rows]
    marked = pair_answers(questions, *sides, measure="reward" if by_reward else None).rows
    marked.sort(key=lambda row: row.row)
    for new, old in zip(marked, rows, strict=True):
        new.row, new.change = old.row, old.change
        new.base.score, new.tuned.score = old.base.score, old.tuned.score
    return marked


@dataclass
class AnswerCounts:
    """What the filters can choose from, and how many rows each choice has."""

    marks: Counter[bool | None] = field(default_factory=Counter)
    changes: Counter[str] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    fields: Counter[str] = field(default_factory=Counter)


def count_answers(rows: Iterable[AnsweredRow], wanted: AnswerFilter = EVERY_ANSWER) -> AnswerCounts:
    """Marks and changes are of the rows that the other filters let through. Labels and fields are of all."""
    counts, others = AnswerCounts(), replace(wanted, wrong=False, change="")
    for row in rows:
        if others.admits(row):
            counts.marks[row.tuned.right] += 1
            counts.changes[row.change] += 1
        counts.labels.update(filter(None, [row.label]))
        counts.fields.update(filter(None, row.tuned.wrong_fields))
    return counts


def prompt_text(row: AnsweredRow) -> str:
    turns = [
        (turn.get("role"), cell_text(turn.get("content") or turn.get("tool_calls"))) for turn in row.messages
    ]
    return turns[0][1] if len(turns) == 1 else "\n\n".join(f"{role}: {text}" for role, text in turns)


def written_as(format: AnswerFormat, found: AnswerSet, wanted: AnswerFilter) -> Iterator[str]:
    rows = found.wrong_first().matching(wanted)
    if format == "jsonl":
        return (row.model_dump_json() + "\n" for row in rows)
    return _as_csv(rows, list(found.verdict.tuned.graders or ()))


def _as_csv(rows: Iterable[AnsweredRow], graders: list[str]) -> Iterator[str]:
    def of_answer(answer: Answer) -> list[Any]:
        marks = RIGHT_OR_WRONG[answer.right], answer.problem, ", ".join(answer.wrong_fields)
        return [answer.text, *marks, answer.score, *map(answer.graders.get, graders)]

    about = ["", "_mark", "_problem", "_wrong_fields", "_score", *(f"_grader:{name}" for name in graders)]
    header = [side + part for side in ("tuned", "base") for part in about]

    def of_row(row: AnsweredRow) -> list[Any]:
        asked = row.row, row.turn, prompt_text(row), row.reference
        return [*asked, *of_answer(row.tuned), *of_answer(row.base), row.change]

    return csv_lines(["row", "turn", "prompt", "expected", *header, "change"], map(of_row, rows))
