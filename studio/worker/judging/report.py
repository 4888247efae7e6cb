"""Two models' measurements become the verdict, and the answers that pages browse."""

from pathlib import Path

from ...data.records import RecordWriter
from ...verdict import ANSWERS, Answer, AnsweredRow, Change, Comparison, MeasureName, Scores, Verdict
from .conclusion import conclude, perplexity, warnings_about
from .examiner import Measurements
from .held_out import HeldOut
from .measures import SCORERS, choose_measure
from .statistics import compare

# Rewording moves one row's chrF by a few points either way.
ROW_CHRF_POINTS = 5


def write_report(
    folder: Path, held_out: HeldOut, base: Measurements, tuned: Measurements, why: str
) -> Verdict:
    """`why` says what limited the answers, in case something did."""
    answered = min(len(base.replies), len(tuned.replies))
    questions = held_out.questions[:answered] if answered else []
    # From all of the references, so that it does not depend on how many there was time for.
    measure = choose_measure([question.reference for question in held_out.questions]) if answered else "loss"
    names: list[MeasureName] = list(dict.fromkeys([measure, "exact_match"])) if answered else []
    scores = {
        name: [
            [
                SCORERS[name](reply.text, q.reference)
                for q, reply in zip(questions, side.replies, strict=False)
            ]
            for side in (base, tuned)
        ]
        for name in names
    }
    if answered:
        scores["stops"] = [[float(r.stopped) for r in side.replies[:answered]] for side in (base, tuned)]
    found = [
        compare("loss", base.losses, tuned.losses, held_out.tokens.trained[held_out.places].tolist()),
        *(compare(name, before, after) for name, (before, after) in scores.items()),
        compare("general_loss", base.general_losses, tuned.general_losses),
    ]

    rows = []
    for index, question in enumerate(questions):
        before, after = (
            Answer(
                **side.replies[index].model_dump(), score=points[index], loss=side.losses[question.position]
            )
            for side, points in zip((base, tuned), scores[measure], strict=True)
        )
        rows.append(
            AnsweredRow(
                row=question.row,
                messages=question.messages,
                reference=question.reference,
                base=before,
                tuned=after,
                change=_change(measure, before, after),
            )
        )
    _write_rows(folder, rows)

    comparisons = {comparison.name: comparison for comparison in found}
    conclusion, sentence = conclude(comparisons, measure)
    return Verdict(
        base=_scores(found, "base"),
        tuned=_scores(found, "tuned"),
        conclusion=conclusion,
        sentence=sentence,
        comparisons=found,
        measure=measure,
        rows=len(held_out.places),
        answered=answered,
        coverage=_coverage(held_out, answered, why),
        warnings=warnings_about(comparisons),
        seconds=base.seconds + tuned.seconds,
    )


def _scores(comparisons: list[Comparison], side: str) -> Scores:
    figures: dict[str, float] = {comparison.name: getattr(comparison, side) for comparison in comparisons}
    return Scores(perplexity=perplexity(figures["loss"]), **figures)


def _change(measure: MeasureName, base: Answer, tuned: Answer) -> Change:
    if abs(tuned.score - base.score) <= (ROW_CHRF_POINTS if measure == "chrf" else 0):
        return "same"
    return "better" if tuned.score > base.score else "worse"


def _write_rows(folder: Path, rows: list[AnsweredRow]) -> None:
    """Among rows that changed alike, those that are still wrong come first, the worst at the top."""
    rows.sort(key=lambda row: (row.tuned.score - row.base.score, row.tuned.score, -row.tuned.loss))
    with RecordWriter(folder / ANSWERS) as writer:
        for number, row in enumerate(rows):
            writer.add_encoded(number, row.model_dump_json().encode())


def _coverage(held_out: HeldOut, answered: int, why: str) -> str:
    rows, total = len(held_out.places), len(held_out.tokens)
    sample = f"The loss is of {rows:,} rows drawn from the {total:,} held out. " if rows < total else ""
    if held_out.audit.task == "text":
        return f"{sample}Plain text has no answers to compare."
    if not answered:
        return f"{sample}No rows were answered: {why}."
    limit = f"in up to {held_out.answer_limit:,} tokens each"
    if answered == rows:
        return f"{sample}Both models answered every row, {limit}."
    if answered == len(held_out.questions):
        why = "the other prompts exceed the maximum length"
    return f"{sample}Both models answered {answered:,} of the {rows:,} rows, {limit}: {why}."
