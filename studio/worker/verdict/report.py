"""Two models' measurements become the verdict, and the answers that pages browse."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp
from pathlib import Path

import numpy as np

from ...grading.conclusion import Comparisons, by_name, conclude
from ...grading.graders import grade_answers, reward_answers
from ...grading.intervals import compare
from ...grading.pairing import Pairing, pair_answers, write_rows
from ...protocol.specs import Progress
from ...protocol.verdict import FURTHER_HEADLINES, HEADLINES, Answer, Comparison, Scores, Verdict
from .evaluator import ModelOutputs
from .feedback import compare_feedback, feedback_warnings
from .held_out import HeldOut

# A pair's answers have not moved apart unless their log-probabilities have by more than this.
TIED_MARGIN = 0.05


def write_report(
    folder: Path,
    held_out: HeldOut,
    base: ModelOutputs,
    tuned: ModelOutputs,
    why: str,
    start: ModelOutputs | None = None,
    doubts: Sequence[str] = (),
    progress: Progress | None = None,
    labels: Sequence[str] = (),
) -> Verdict:
    """`why` says what limited the answers, in case something did. `labels` are those of the run's own data.

    `start` is the run that this one was trained further from, which may be `base` itself.
    """
    answered, warnings = min(len(base.replies), len(tuned.replies)), list(doubts)
    # Each answer is graded once, however many it is compared with.
    of_tuned = _graded(held_out, tuned, answered, warnings, progress)

    def against(other: ModelOutputs) -> Pairing:
        answers = _graded(held_out, other, answered, warnings, progress)
        pairing = pair_answers(
            held_out.for_grading() if answers else [],
            answers,
            of_tuned[: len(answers)],
            graders=[one for one in held_out.recipe.graders if _has_scored(one.name, answers, of_tuned)],
            measure="reward"
            if held_out.task.writes_answers
            else None
            if held_out.task.has_prompts
            else "chrf",
            # Twice, since a label is an answer that comes back.
            trained=[*labels, *labels, *held_out.trained_answers] if answers else [],
            run_graders=True,
            progress=progress,
        )
        return _with_losses(pairing, held_out, other, tuned)

    pairing = against(base)
    write_rows(folder, pairing.rows)
    verdict = pairing.verdict(_coverage(held_out, answered, why), base.seconds + tuned.seconds)
    verdict.rows = len(held_out.places)
    if start is not None:
        deciding, against_base = pairing, ""
        if start is not base:
            deciding = against(start)
            against_base = f" Against the base model: {HEADLINES[verdict.conclusion].lower()}."
            verdict.since_start, verdict.seconds = deciding.comparisons, verdict.seconds + start.seconds
            warnings += deciding.warnings
        verdict.conclusion, sentence = conclude(by_name(deciding.comparisons), deciding.measure)
        verdict.further, verdict.summary = True, deciding.summary
        sentence = sentence.replace(HEADLINES[verdict.conclusion], FURTHER_HEADLINES[verdict.conclusion], 1)
        verdict.sentence = f"{deciding.summary} {sentence}{against_base}".lstrip()
    if held_out.task.example_kind == "feedback":
        warnings += feedback_warnings(held_out.is_good)
    if held_out.recipe.graders and not answered:
        warnings.append("No rows were answered, so the graders had nothing to grade.")
    warnings += [*pairing.warnings, *warnings_about(by_name(pairing.comparisons))]
    verdict.warnings = list(dict.fromkeys(warnings))
    return verdict


def _graded(
    held_out: HeldOut, outputs: ModelOutputs, count: int, warnings: list[str], progress: Progress | None
) -> list[Answer]:
    if not (replies := outputs.replies[:count]):
        return []
    recipe, sides = held_out.recipe, len(held_out.scored_rows) // len(held_out.places)
    answers = [
        Answer(
            text=reply.text,
            stopped=reply.stopped,
            score=0,
            loss=outputs.losses[question.position * sides] if sides else None,
        )
        for question, reply in zip(held_out.questions, replies, strict=False)
    ]
    questions, ids = held_out.for_grading()[: len(answers)], [reply.ids for reply in replies]
    if held_out.task.writes_answers:
        reward_answers(questions, answers, recipe.rewards, ids, recipe.seed)
    warnings += grade_answers(questions, answers, recipe.graders, ids, recipe.seed, progress)
    return answers


def _has_scored(grader: str, *sides: Sequence[Answer]) -> bool:
    return all(grader in answer.graders for answers in sides for answer in answers)


def _with_losses(pairing: Pairing, held_out: HeldOut, before: ModelOutputs, after: ModelOutputs) -> Pairing:
    losses = _compare_losses(held_out, before.losses, after.losses)
    general = compare("general_loss", before.general_losses, after.general_losses)

    def scores(side: str) -> Scores:
        figures = {one.name: getattr(one, side) for one in (*losses, general)}
        of_loss = {"perplexity": perplexity(figures["loss"])} if "loss" in figures else {}
        return Scores(**{**dict(getattr(pairing, side)), **figures, **of_loss})

    comparisons = [*losses, *pairing.comparisons, general]
    return replace(pairing, comparisons=comparisons, base=scores("base"), tuned=scores("tuned"))


def _compare_losses(held_out: HeldOut, base: list[float], tuned: list[float]) -> list[Comparison]:
    sizes = held_out.tokens.trained[held_out.scored_rows]
    if held_out.task.example_kind == "feedback":
        return compare_feedback(held_out.is_good, sizes, base, tuned)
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


def _coverage(held_out: HeldOut, answered: int, why: str) -> str:
    rows, total = len(held_out.places), held_out.audit.held_out_rows
    sample = f"The verdict is on {rows:,} rows drawn from the {total:,} held out. " if rows < total else ""
    if not held_out.task.has_prompts:
        if not held_out.recipe.graders:
            return f"{sample}Plain text has no answers to compare."
        sample += "For the graders, an answer is the rest of a text whose start is given. "
    if held_out.task.example_kind == "feedback":
        sample += "Only rows with a thumbs-up have an answer to compare with. "
        if not (rows := int(held_out.is_good.sum())):
            return sample.strip()
    if not answered:
        return f"{sample}No rows were answered: {why}."
    limit, questions = f"in up to {held_out.answer_limit:,} tokens each", held_out.questions
    if held_out.asks_every_turn:
        due, of_all = (sum(bool(one.calls) for one in part) for part in (questions[:answered], questions))
        calls = f" A call is due in {due:,} of them." if of_all else ""
        turns = f"{len(questions):,} assistant turns that fit the maximum length, {limit}"
        if answered == len(questions):
            return f"{sample}Both models answered all {turns}.{calls}"
        return f"{sample}Both models answered {answered:,} of the {turns}: {why}.{calls}"
    if answered == rows:
        return f"{sample}Both models answered every row, {limit}."
    if answered == len(questions):
        why = "the other prompts exceed the maximum length"
    return f"{sample}Both models answered {answered:,} of the {rows:,} rows, {limit}: {why}."


def warnings_about(comparisons: Comparisons) -> list[str]:
    found = []
    if (general := comparisons["general_loss"]).change == "worse":
        found.append(
            f"The model has forgotten some general text: its perplexity there rose from "
            f"{perplexity(general.base):,.1f} to {perplexity(general.tuned):,.1f}. If it must do other work "
            "too, train for fewer steps or at a lower learning rate."
        )
    if (stops := comparisons.get("stops")) and stops.change == "worse":
        found.append(
            f"Only {stops.show(stops.tuned)} of its answers stop by themselves, against "
            f"{stops.show(stops.base)} of the base model's. Check that training rows are not cut off."
        )
    return found


def perplexity(loss: float) -> float:
    # JSON has no infinity.
    return exp(min(loss, 700))
