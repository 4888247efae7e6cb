"""A recipe's rewards and graders, applied to answers. A grader that fails costs only its own scores."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from ..errors import TuneloftError
from ..protocol.specs import Progress
from ..protocol.verdict import Answer, AnsweredRow, Call
from ..recipe.reward import Reward, Score
from .calls import turn_as_text
from .judge import Judge, Preference, Tick, endpoint_of
from .marking import Marking, named
from .scorer import Scorer, weighted_sum

# A function's time limit is for this many answers, about as many as a step of GRPO has.
BATCH = 64
Ids = Sequence[list[int]] | None


@dataclass(frozen=True)
class GradedPrompt:
    """What is asked and expected: an `AnsweredRow` before its answers."""

    row: int
    messages: list[dict[str, Any]]
    reference: str
    turn: int | None = None
    calls: list[Call] | None = None
    tools: list[Any] | None = None
    columns: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, row: AnsweredRow) -> Self:
        return cls(row.row, row.messages, row.reference, row.turn, row.calls, row.tools, row.columns)

    @classmethod
    def of_example(cls, row: int, example: dict[str, Any], columns: dict[str, Any]) -> Self:
        """Its last answer, before any chat template. Plain text is continued from its middle."""
        if "text" in example:
            text, middle = example["text"], len(example["text"]) // 2
            return cls(row, [{"role": "user", "content": text[:middle]}], text[middle:], columns=columns)
        if "answer" in example:
            return cls(row, example["messages"], example["answer"] or "", columns=example["columns"])
        turns = example.get("messages") or example["prompt"] + example["chosen"]
        last = max(place for place, turn in enumerate(turns) if turn["role"] == "assistant")
        reference = turn_as_text(turns[last]).strip()
        return cls(row, turns[:last], reference, tools=example.get("tools"), columns=columns)


def score_texts(
    scorer: Scorer, questions: Sequence[GradedPrompt], texts: Sequence[str], ids: Ids = None, seed: int = 0
) -> list[dict[str, Score]]:
    """For each text, every score by name."""
    names = dict.fromkeys(name for question in questions for name in question.columns)
    columns = {name: [question.columns.get(name) for question in questions] for name in names}
    columns["answer"] = [question.reference or None for question in questions]
    prompts = [question.messages for question in questions]
    scores = scorer.judge(prompts, list(texts), None if ids is None else list(ids), columns, seed)
    return [dict(zip(scores, given, strict=True)) for given in zip(*scores.values(), strict=True)]


def reward_answers(
    questions: Sequence[GradedPrompt],
    answers: Sequence[Answer],
    rewards: Sequence[Reward],
    ids: Ids = None,
    seed: int = 0,
) -> None:
    """Sets each answer's `score` to its reward."""
    with Scorer(rewards) as scorer:
        given = score_texts(scorer, questions, [answer.text for answer in answers], ids, seed)
    for answer, scores in zip(answers, given, strict=True):
        answer.score = weighted_sum(rewards, {name: score.value for name, score in scores.items()})


def grade_answers(
    questions: Sequence[GradedPrompt],
    answers: Sequence[Answer],
    graders: Sequence[Reward],
    ids: Ids = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> list[str]:
    """Fills in `graders` and `reasons`, unless the answers have them. Returns what the user should know."""
    warnings = []
    for grader in graders:
        if all(grader.name in answer.graders for answer in answers):
            continue
        try:
            scores = _scores_by(grader, questions, answers, ids, seed, progress or (lambda *_: None))
        except TuneloftError as error:
            warnings.append(f"The grader {grader.name} gave no scores. {error}")
            continue
        for answer, score in zip(answers, scores, strict=True):
            answer.graders[grader.name] = score.value
            answer.reasons |= {grader.name: score.reason} if score.reason else {}
        if unscored := sum(score.value is None for score in scores):
            warnings.append(
                f"The grader {grader.name} had no opinion of {unscored:,} of a model's {len(scores):,} "
                "answers, and its mean leaves those out."
                + " Each of them says why."
                * any(one.value is None and bool(one.reason) for one in scores)
            )
    return warnings


def _scores_by(
    grader: Reward,
    questions: Sequence[GradedPrompt],
    answers: Sequence[Answer],
    ids: Ids,
    seed: int,
    progress: Progress,
) -> list[Score]:
    scores: list[Score] = []

    def tick(done: int, _: int) -> None:
        progress(f"Verdict: grading with {grader.name}", len(scores) + done, len(answers))

    with Scorer([grader.model_copy(update={"weight": 1})], "grader", tick) as scorer:
        for start in range(0, len(answers), BATCH):
            tick(0, 0)
            part = slice(start, start + BATCH)
            texts = [answer.text for answer in answers[part]]
            given = score_texts(scorer, questions[part], texts, ids[part] if ids else None, seed)
            scores += [one[grader.name] for one in given]
    return scores


def preferences(
    judge: Reward,
    questions: Sequence[GradedPrompt],
    base: Sequence[Answer],
    tuned: Sequence[Answer],
    progress: Progress | None = None,
) -> list[Preference | None]:
    tick: Tick | None = progress and partial(progress, f"Verdict: {judge.name} is comparing the answers")
    with closing(Judge(judge, tick)) as model:
        return model.prefer(
            [question.messages for question in questions],
            [(old.text, new.text) for old, new in zip(base, tuned, strict=True)],
            [question.reference for question in questions],
        )


def add_grades(marking: Marking, graders: Sequence[Reward]) -> None:
    """Where no reference says whether an answer is right, the graders that have a weight do."""
    marking.judges = {grader.name: str(endpoint_of(grader)) for grader in graders if grader.is_judge}
    scored = marking.scores.graders or {}
    deciding = [grader for grader in graders if grader.weight and grader.name in scored]
    if marking.measure != "chrf" or not deciding:
        return
    totals: list[float | None] = []
    for answer, mistakes in zip(marking.answers, marking.mistakes, strict=True):
        values = {grader.name: answer.graders.get(grader.name) for grader in deciding}
        # A negative weight makes it a penalty, which a right answer stays clear of.
        failed = [
            grader.name
            for grader in deciding
            if (value := values[grader.name]) is not None
            and (value >= grader.pass_mark) != (grader.weight > 0)
        ]
        has_opinion = any(value is not None for value in values.values())
        answer.score = weighted_sum(deciding, values)
        totals.append(answer.score if has_opinion else None)
        if has_opinion:
            answer.right, answer.problem = not failed, f"It fails {named(failed)}." if failed else ""
            mistakes[:] = [("grader", name) for name in failed if len(deciding) > 1]
    marking.measure, marking.points = "grade", {"grade": totals, **marking.points}
    if models := [marking.judges[grader.name] for grader in deciding if grader.is_judge]:
        marking.decided_by = ", ".join(dict.fromkeys(models))
