"""Two models' answers to the same questions, marked, graded and compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..data.records import RecordWriter
from ..errors import TuneloftError
from ..protocol.specs import Progress
from ..protocol.verdict import ANSWERS, Answer, AnsweredRow, Change, Comparison, MeasureName, Scores, Verdict
from ..recipe.reward import Reward
from .answers import final_answer, reference_answer
from .calls import read_calls
from .conclusion import by_name, conclude, summarise
from .graders import GradedPrompt, add_grades, grade_answers, preferences
from .intervals import compare
from .marking import Expected, Marking, compare_markings, mark_answers

# Rewording moves one row's chrF by a few points either way.
ROW_CHRF_POINTS = 5


@dataclass
class Pairing:
    measure: MeasureName = "loss"
    # Regressions first.
    rows: list[AnsweredRow] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    base: Scores = field(default_factory=Scores)
    tuned: Scores = field(default_factory=Scores)
    summary: str = ""
    labels: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The summary, for when the other model is not this one's base.
    rival_summary: str = ""

    def verdict(self, coverage: str, seconds: float = 0, base_name: str | None = None) -> Verdict:
        conclusion, sentence = conclude(by_name(self.comparisons), self.measure)
        summary = self.rival_summary if base_name else self.summary
        return Verdict(
            base=self.base,
            tuned=self.tuned,
            conclusion=conclusion,
            sentence=f"{summary} {sentence}".lstrip(),
            comparisons=self.comparisons,
            measure=self.measure,
            rows=len({row.row for row in self.rows}),
            answered=len(self.rows),
            coverage=coverage,
            warnings=self.warnings,
            seconds=seconds,
            summary=summary,
            right=sum(row.tuned.right is True for row in self.rows),
            wrong=sum(row.tuned.right is False for row in self.rows),
            labels=self.labels,
            base_name=base_name,
        )


def pair_answers(
    questions: Sequence[GradedPrompt],
    base: Sequence[Answer],
    tuned: Sequence[Answer],
    *,
    graders: Sequence[Reward] = (),
    measure: MeasureName | None = None,
    labels: Sequence[str] = (),
    trained: Sequence[str] = (),
    run_graders: bool = False,
    progress: Progress | None = None,
) -> Pairing:
    """The answers are to the first of the questions. They are marked afresh, and keep their graders' scores.

    With `run_graders`, missing scores are filled in and judges compare the pairs, which only a worker may do.
    If the measure is `reward`, each answer's `score` is taken as its reward. `mark_answers` has the rest.
    """
    if not tuned:
        return Pairing()
    asked, warnings = questions[: len(tuned)], list[str]()
    for answers in (base, tuned) if run_graders else ():
        warnings += grade_answers(asked, answers, graders, progress=progress)
    before, after = (_marked(questions, side, measure, labels, trained) for side in (base, tuned))
    # A grader decides only if it has scored both.
    shared = (before.scores.graders or {}).keys() & (after.scores.graders or {}).keys()
    graders = [grader for grader in graders if grader.name in shared]
    for marking, answers in ((before, base), (after, tuned)):
        add_grades(marking, graders)
        marking.points["stops"] = [float(answer.stopped) for answer in answers]
        if measure == "reward":
            marking.points = {"reward": [answer.score for answer in answers], **marking.points}
            for marked, answer in zip(marking.answers, answers, strict=True):
                marked.score = answer.score
    main: MeasureName = "reward" if measure == "reward" else after.measure
    rows = [
        AnsweredRow(**vars(question), base=old, tuned=new, change=_change(main, old, new))
        for question, old, new in zip(asked, before.answers, after.answers, strict=True)
    ]
    for row, label in zip(rows, after.expected, strict=False):
        row.label = label
    comparisons = compare_markings(before, after)
    for judge in (grader for grader in graders if grader.is_judge and run_graders):
        comparisons += _compare_by_judge(judge, after.judges[judge.name], rows, warnings, progress)
    if unread := sum(bool(row.calls) and not read_calls(row.reference) for row in rows):
        warnings.append(
            f"The chat template prints {unread:,} of the expected tool calls in a form that Tuneloft cannot "
            "read, so those are right only if they match word for word."
        )
    rows.sort(key=_order)
    return Pairing(
        measure=main,
        rows=rows,
        comparisons=comparisons,
        base=before.scores,
        tuned=after.scores,
        summary=summarise(before, after),
        labels=after.labels,
        warnings=list(dict.fromkeys(warnings)),
        rival_summary=summarise(before, after, is_rival=True),
    )


def write_rows(job_folder: Path, rows: Sequence[AnsweredRow]) -> None:
    with RecordWriter(job_folder / ANSWERS) as writer:
        for number, row in enumerate(rows):
            writer.add_encoded(number, row.model_dump_json().encode())


def _marked(
    questions: Sequence[GradedPrompt],
    answers: Sequence[Answer],
    measure: MeasureName | None,
    labels: Sequence[str],
    trained: Sequence[str],
) -> Marking:
    # All of the references choose the measure, so that it does not depend on how many there was time for.
    references = [Expected(question.reference, question.calls) for question in questions]
    texts = [answer.text for answer in answers]
    if measure == "reward":
        references = [Expected(reference_answer(one.text), one.calls) for one in references]
        texts = list(map(final_answer, texts))
    if measure != "reward" or all(reference.text for reference in references):
        chosen = "chrf" if measure == "grade" else measure
        marking = mark_answers(references, texts, measure=chosen, labels=labels, trained=trained)
    else:
        blank = [Answer(text=text, stopped=True, score=0, loss=None) for text in texts]
        marking = Marking("chrf", blank, mistakes=[[] for _ in texts])
    for marked, given in zip(marking.answers, answers, strict=True):
        marked.text, marked.stopped, marked.loss = given.text, given.stopped, given.loss
        marked.graders, marked.reasons = given.graders, given.reasons
    return marking


def _compare_by_judge(
    judge: Reward, model: str, rows: list[AnsweredRow], warnings: list[str], progress: Progress | None
) -> list[Comparison]:
    try:
        sides = [row.base for row in rows], [row.tuned for row in rows]
        chosen = preferences(judge, list(map(GradedPrompt.of, rows)), *sides, progress)
    except TuneloftError as error:
        warnings.append(f"The judge {judge.name} did not compare the pairs. {error}")
        return []
    for row, winner in zip(rows, chosen, strict=True):
        row.preferred |= {judge.name: winner} if winner else {}
    if undecided := chosen.count(None):
        warnings.append(
            f"The judge {judge.name} gave no choice that could be read for {undecided:,} of the "
            f"{len(rows):,} pairs, and those are left out."
        )
    if undecided == len(rows):
        return []
    wins = ([winner == side for winner in chosen if winner] for side in ("base", "tuned"))
    found = compare("preferred", *wins)
    return [found.model_copy(update={"called": f"Preferred by {judge.name}", "judge": model})]


def _change(measure: MeasureName, base: Answer, tuned: Answer) -> Change:
    if abs(tuned.score - base.score) <= (ROW_CHRF_POINTS if measure == "chrf" else 0):
        return "same"
    return "better" if tuned.score > base.score else "worse"


def _order(row: AnsweredRow) -> tuple[float, ...]:
    """Regressions first. Among rows that changed alike, the worst is at the top."""
    return row.tuned.score - row.base.score, row.tuned.score, -(row.tuned.loss or 0)
