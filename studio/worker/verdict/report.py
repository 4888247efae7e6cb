"""Two models' measurements become the verdict, and the answers that pages browse."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.records import RecordWriter
from ...grading.answers import final_answer, reference_answer
from ...grading.measures import SCORERS, choose_measure
from ...grading.scorer import Scorer, weighted_sum
from ...protocol.verdict import (
    ANSWERS,
    FURTHER_HEADLINES,
    HEADLINES,
    Answer,
    AnsweredRow,
    Change,
    Comparison,
    MeasureName,
    Scores,
    Verdict,
)
from ..generate.rollouts import score_answers
from .conclusion import compare, conclude, perplexity, warnings_about
from .evaluator import GeneratedAnswer, ModelOutputs
from .held_out import HeldOut, HeldOutPrompt

# Rewording moves one row's chrF by a few points either way.
ROW_CHRF_POINTS = 5
# A pair's answers have not moved apart unless their log-probabilities have by more than this.
TIED_MARGIN = 0.05
# By measure, each answered row's score.
RowScores = dict[MeasureName, list[float]]


def write_report(
    folder: Path,
    held_out: HeldOut,
    base: ModelOutputs,
    tuned: ModelOutputs,
    why: str,
    start: ModelOutputs | None = None,
    doubts: Sequence[str] = (),
) -> Verdict:
    """`why` says what limited the answers, in case something did.

    `start` is the run that this one was trained further from, which may be `base` itself.
    """
    questions, scores, found = _compare_models(held_out, base, tuned)
    answered = len(questions)
    measure: MeasureName = next(iter(scores[0]), "loss")

    rows, sides = [], len(held_out.scored_rows) // len(held_out.places)
    for index, question in enumerate(questions):
        before, after = (
            Answer(
                text=side.replies[index].text,
                stopped=side.replies[index].stopped,
                score=points[measure][index],
                loss=side.losses[question.position * sides] if sides else None,
            )
            for side, points in zip((base, tuned), scores, strict=True)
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
    since_start: list[Comparison] = []
    if start is not None:
        against_base = ""
        if start is not base:
            against_base = f" Against the base model: {HEADLINES[conclusion].lower()}."
            _, (of_start, _), since_start = _compare_models(held_out, start, tuned)
            conclusion, sentence = conclude({c.name: c for c in since_start}, next(iter(of_start), "loss"))
        sentence = sentence.replace(HEADLINES[conclusion], FURTHER_HEADLINES[conclusion], 1) + against_base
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
        warnings=[*doubts, *warnings_about(comparisons)],
        seconds=base.seconds + tuned.seconds + (start.seconds if start and since_start else 0),
        further=start is not None,
        since_start=since_start,
    )


def _compare_models(
    held_out: HeldOut, before: ModelOutputs, after: ModelOutputs
) -> tuple[list[HeldOutPrompt], list[RowScores], list[Comparison]]:
    """The questions that both answered, the scores of either, and every measure."""
    answered = min(len(before.replies), len(after.replies))
    questions = held_out.questions[:answered] if answered else []
    scores = [_score_replies(held_out, questions, side.replies[:answered]) for side in (before, after)]
    found = [
        *_compare_losses(held_out, before.losses, after.losses),
        *(compare(name, scores[0][name], scores[1][name]) for name in scores[0]),
        compare("general_loss", before.general_losses, after.general_losses),
    ]
    return questions, scores, found


def _score_replies(
    held_out: HeldOut, questions: Sequence[HeldOutPrompt], replies: Sequence[GeneratedAnswer]
) -> RowScores:
    """By each measure that suits the answers, the main one first."""
    if not replies:
        return {}
    scores: RowScores = {}
    texts = [reply.text for reply in replies]
    # The measure goes by all of the references, so that it does not depend on how many there was time for.
    references = [question.reference for question in held_out.questions]
    if requests := [question.request for question in questions if question.request]:
        rewards = held_out.recipe.rewards
        with Scorer(rewards) as scorer:
            given = score_answers(scorer, requests, texts, [r.ids for r in replies], held_out.recipe.seed)
        scores["reward"] = [weighted_sum(rewards, answer) for answer in given]
        texts, references = list(map(final_answer, texts)), list(map(reference_answer, references))
    if all(references) or not requests:
        names: list[MeasureName] = [choose_measure(references), "exact_match"]
        scores |= {name: list(map(SCORERS[name], texts, references)) for name in names}
    return scores | {"stops": [float(reply.stopped) for reply in replies]}


def _compare_losses(held_out: HeldOut, base: list[float], tuned: list[float]) -> list[Comparison]:
    sizes = held_out.tokens.trained[held_out.scored_rows]
    if held_out.task.example_kind != "preference":
        return [compare("loss", base, tuned, sizes.tolist())] if base else []
    # How much likelier each chosen answer is than its rejected one, as a log.
    before, after = (np.diff((sizes * losses).reshape(-1, 2))[:, 0] for losses in (base, tuned))
    right = np.where(abs(after - before) < TIED_MARGIN, 0.5, after > before)
    return [
        compare("preference_accuracy", [0.5] * len(right), right.tolist()),
        compare("likelier_chosen", (before > 0).tolist(), (after > 0).tolist()),
        compare("loss", base[0::2], tuned[0::2], sizes[0::2].tolist()),
    ]


def _scores(comparisons: list[Comparison], side: str) -> Scores:
    figures: dict[str, float] = {comparison.name: getattr(comparison, side) for comparison in comparisons}
    return Scores(perplexity=perplexity(figures["loss"]) if "loss" in figures else None, **figures)


def _change(measure: MeasureName, base: Answer, tuned: Answer) -> Change:
    if abs(tuned.score - base.score) <= (ROW_CHRF_POINTS if measure == "chrf" else 0):
        return "same"
    return "better" if tuned.score > base.score else "worse"


def _write_rows(folder: Path, rows: list[AnsweredRow]) -> None:
    """Among rows that changed alike, those that are still wrong come first, the worst at the top."""
    rows.sort(key=lambda row: (row.tuned.score - row.base.score, row.tuned.score, -(row.tuned.loss or 0)))
    with RecordWriter(folder / ANSWERS) as writer:
        for number, row in enumerate(rows):
            writer.add_encoded(number, row.model_dump_json().encode())


def _coverage(held_out: HeldOut, answered: int, why: str) -> str:
    rows, total = len(held_out.places), held_out.audit.held_out_rows
    sample = f"The verdict is on {rows:,} rows drawn from the {total:,} held out. " if rows < total else ""
    if not held_out.task.has_prompts:
        return f"{sample}Plain text has no answers to compare."
    if not answered:
        return f"{sample}No rows were answered: {why}."
    limit = f"in up to {held_out.answer_limit:,} tokens each"
    if answered == rows:
        return f"{sample}Both models answered every row, {limit}."
    if answered == len(held_out.questions):
        why = "the other prompts exceed the maximum length"
    return f"{sample}Both models answered {answered:,} of the {rows:,} rows, {limit}: {why}."
