"""Two runs on the same rows. Rows are matched by their prompts, since an edited file numbers them anew."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from ..errors import ConflictError, InputError, NotFoundError
from ..grading.answers import without_reasoning
from ..grading.graders import GradedPrompt
from ..grading.marking import named
from ..grading.pairing import pair_answers
from ..protocol.verdict import Answer, AnsweredRow, MeasureName, Verdict
from ..store.database import Store
from ..store.tables import Evaluation, Run, Status
from .answers import AnswerFilter, AnswerPage, AnswerSet, job_named, open_answers
from .scores import scorings_of

Pair = tuple[AnsweredRow, AnsweredRow]
SCORE_BOTH = "Score both on one dataset, and compare them again."


@dataclass(frozen=True, kw_only=True)
class PairedAnswers(AnswerSet):
    """Its `run` and `job` are the later side's, whose row numbers and expected answers it shows."""

    left: AnswerSet
    right: AnswerSet
    right_name: str


class PairedPage(AnswerPage):
    """In it, `base` is the left side and `tuned` the right."""

    verdict: Verdict

    @classmethod
    def of(cls, found: PairedAnswers, wanted: AnswerFilter, offset: int, limit: int) -> Self:
        return cls(**dict(found.page(wanted, offset, limit)), verdict=found.verdict)


@dataclass(frozen=True)
class _Side:
    """A finished job's answers never change, so its id and its name can key a cache."""

    id: str
    name: str
    answers: AnswerSet = field(compare=False)


def pair_runs(store: Store, left: str, right: str) -> PairedAnswers:
    """Each names a run or a scoring. The left one's answers stand in the base model's place.

    Runs that have no held-out prompts in common are compared on a dataset that both were scored on.
    """
    (one, first), (other, second) = job_named(store, left), job_named(store, right)
    if first.id == second.id:
        raise InputError(f"Both sides are {one.name}. Choose two different runs.")
    try:
        return _pair_jobs(store, first.id, second.id)
    except ConflictError:
        if first is not one or second is not other:
            raise
        for shared in scorings_of(store, [one, other]).values():
            if sum(bool(job.verdict and job.verdict.answered) for job in shared.values()) == 2:
                return _pair_jobs(store, shared[one.id].id, shared[other.id].id)
        raise


def pair_if_two(store: Store, runs: Sequence[Run]) -> tuple[PairedAnswers | None, str | None]:
    """The later of two finished runs against the earlier, or why there is no such comparison."""
    if len(runs) != 2 or any(run.status != Status.finished for run in runs):
        return None, None
    earlier, later = sorted(runs, key=lambda run: run.created_at)
    try:
        return pair_runs(store, earlier.id, later.id), None
    except (ConflictError, NotFoundError) as error:
        return None, str(error)


def _pair_jobs(store: Store, *ids: str) -> PairedAnswers:
    left, right = (open_answers(store, id) for id in ids)
    sides = []
    for side in (left, right):
        if not side.verdict.answered:
            raise ConflictError(
                f"{side.run.name} was judged by its loss alone, without answers. {SCORE_BOTH}"
            )
        name = side.run.name
        if isinstance(side.job, Evaluation) and side.job.checkpoint:
            name += f" at step {side.job.checkpoint:,}"
        elif left.run.name == right.run.name:
            name += f" ({side.job.id})"
        sides.append(_Side(side.job.id, name, side))
    return _paired(*sides)


@lru_cache(maxsize=2)
def _paired(left: _Side, right: _Side) -> PairedAnswers:
    old, new = left.answers, right.answers
    pairs, systems_differ = match_rows(old.rows, new.rows)
    by_number = not pairs and old.dataset_id == new.dataset_id
    if by_number:
        # Only in the very same data does a number name the same row.
        numbered = {(row.row, row.turn): row for row in old.rows}
        pairs = [(numbered[key], row) for row in new.rows if (key := (row.row, row.turn)) in numbered]
    if not pairs:
        raise ConflictError(
            f"{left.name} and {right.name} have answered no prompt in common: their rows or their prompt "
            f"templates differ. {SCORE_BOTH}"
        )
    # The later one has the corrections.
    later = max(left, right, key=lambda side: side.answers.job.created_at)
    graders = [grader for grader in new.run.recipe.graders if grader in old.run.recipe.graders]
    kept = [grader.name for grader in graders]
    questions, before, after, corrected = [], [], [], 0
    for one, other in pairs:
        is_corrected = _expected(one) != _expected(other)
        corrected += is_corrected
        questions.append(GradedPrompt.of(one if later is left else other))
        before.append(_with_graders(one.tuned, kept, is_corrected))
        after.append(_with_graders(other.tuned, kept, is_corrected))

    measure: MeasureName | None = later.answers.verdict.measure
    rewards = [side.run.recipe.rewards if side.verdict.measure == "reward" else [] for side in (old, new)]
    warnings = []
    if any(rewards) and (rewards[0] != rewards[1] or corrected):
        if not all(question.reference for question in questions):
            raise ConflictError(
                f"{left.name} and {right.name} were not rewarded alike, and the rows have no expected "
                "answers, so nothing measures both. Give both runs the same rewards."
            )
        warnings.append("The two were not rewarded alike, so they are compared by the expected answers.")
        measure = None
    elif later.answers.marked_now and not any(rewards):
        measure = None
    if lone := {grader.name for side in (old, new) for grader in side.run.recipe.graders} - set(kept):
        warnings.append(f"Left out, as the two runs do not grade alike with them: {named(sorted(lone))}.")
    for side in (left, right):
        if isinstance(side.answers.job, Evaluation):
            warnings += [f"{side.name}: {warning}" for warning in side.answers.verdict.warnings]

    labels = [*old.verdict.labels, *new.verdict.labels]
    pairing = pair_answers(questions, before, after, graders=graders, measure=measure, labels=labels)
    pairing.warnings += warnings
    said = [_coverage(left, right, len(pairs))]
    if by_number:
        said.append("Each worded its prompts in its own way, so these are the same rows of one dataset.")
    elif systems_differ:
        said.append("Each had its own system prompt.")
    if corrected:
        said.append(
            f"The expected answer differs on {corrected:,} of them. Both are marked against the later one, "
            f"which {later.name} has{', and the graders leave those rows out' * bool(graders)}."
        )
    verdict = pairing.verdict(" ".join(said), base_name=left.name)
    return PairedAnswers(
        later.answers.run,
        later.answers.job,
        verdict,
        pairing.rows,
        left=old,
        right=new,
        right_name=right.name,
    )


def _with_graders(answer: Answer, names: list[str], outdated: bool) -> Answer:
    """A grader may have read the expected answer, so its score does not outlive a correction."""
    scores = {name: None if outdated else answer.graders[name] for name in names if name in answer.graders}
    reasons = {name: why for name, why in answer.reasons.items() if scores.get(name) is not None}
    return answer.model_copy(update={"graders": scores, "reasons": reasons})


def _coverage(left: _Side, right: _Side, matched: int) -> str:
    job = right.answers.job
    where = f" of {job.dataset_name}" if isinstance(job, Evaluation) else ""
    said = f"Both answered the same {matched:,} prompt{'s' * (matched != 1)}{where}."
    alone = [
        f"{count:,} that only {side.name} answered"
        for side in (left, right)
        if (count := side.answers.verdict.answered - matched)
    ]
    return f"{said} Left out: {', and '.join(alone)}." if alone else said


def match_rows(left: Iterable[AnsweredRow], right: Iterable[AnsweredRow]) -> tuple[list[Pair], bool]:
    """The rows with the same prompt, each used once. And whether that took setting system prompts aside.

    A system prompt that all of a run's rows share is a setting of the run. Any other is part of its row.
    """
    ones, others = list(left), list(right)
    systems = [{_turns(row, system=True) for row in side} for side in (ones, others)]
    is_setting = all(len(side) == 1 for side in systems)

    def prompt(row: AnsweredRow) -> tuple[str, ...]:
        return (
            _turns(row, system=False),
            "" if is_setting else _turns(row, system=True),
            json.dumps(row.tools, sort_keys=True),
        )

    pairs: list[Pair] = []
    # Of rows that share a prompt, those that also expect the same answer belong together.
    keys: list[Callable[[AnsweredRow], object]] = [lambda row: (prompt(row), _expected(row)), prompt]
    for key in keys:
        waiting: defaultdict[object, deque[AnsweredRow]] = defaultdict(deque)
        for row in ones:
            waiting[key(row)].append(row)
        unmatched = []
        for row in others:
            if alike := waiting[key(row)]:
                pairs.append((alike.popleft(), row))
            else:
                unmatched.append(row)
        ones, others = [row for rest in waiting.values() for row in rest], unmatched
    # The stored order follows the marks, and the interval's resampling should not.
    pairs.sort(key=lambda pair: prompt(pair[0]))
    return pairs, is_setting and systems[0] != systems[1]


def _expected(row: AnsweredRow) -> str:
    """Each chat template prints calls and reasoning in its own way, which is no correction."""
    if row.calls:
        return json.dumps([call.model_dump() for call in row.calls], sort_keys=True)
    return without_reasoning(row.reference).strip()


def _turns(row: AnsweredRow, system: bool) -> str:
    return json.dumps(
        [turn for turn in row.messages if (turn.get("role") == "system") == system], sort_keys=True
    )
