"""Scores a batch of answers with a recipe's rewards."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from ..errors import InputError
from . import game_2048, matrix_product, text
from .catalog import check_rewards
from .function_process import Died, FunctionProcess
from .reward import Reward, Score
from .sandbox import CodeFailed, find_code

# Each has FUNCTION, the name that the model must define, and `judge(code, seed)`.
CODE_TASKS = {"play_2048": game_2048, "matrix_product": matrix_product}
MAX_SANDBOXES = 8
# For one answer. math-verify's first use is slow, so it is part of loading.
MATCH_SECONDS = 3
MATCHERS = {
    "regex": f"from {__package__}.matching import regex",
    "correct_number": f"from {__package__}.matching import correct_number\n"
    "import logging; logging.disable(); correct_number(['$x$'], '1')",
}


class Scorer:
    """A context manager, because some rewards keep a process."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        check_rewards(rewards, has_answers=True)
        self._rewards = rewards
        self._processes = {
            reward.name: FunctionProcess(reward.name, code)
            for reward in rewards
            if (code := reward.code or MATCHERS.get(reward.name))
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.close()

    def score(
        self,
        prompts: list[list[dict[str, Any]]],
        completions: list[str],
        completion_ids: list[list[int]] | None,
        columns: dict[str, list[Any]],
        seed: int,
    ) -> dict[str, list[float | None]]:
        """Unweighted, by the reward's name. Every list has an item for each completion.

        `columns["answer"]` holds the rows' answers. `seed` fixes the inputs that a model's code is run on.
        """
        judged = self.judge(prompts, completions, completion_ids, columns, seed)
        return {name: [score.value for score in scores] for name, scores in judged.items()}

    def judge(
        self,
        prompts: list[list[dict[str, Any]]],
        completions: list[str],
        completion_ids: list[list[int]] | None,
        columns: dict[str, list[Any]],
        seed: int,
    ) -> dict[str, list[Score]]:
        """As `score`, with the reasons."""
        answers = columns.get("answer") or [None] * len(completions)
        arguments = {
            **columns,
            "answer": answers,
            "prompts": prompts,
            "completions": [[{"role": "assistant", "content": content}] for content in completions],
            "completion_ids": completion_ids,
        }
        return {
            reward.name: self._call_own(reward, arguments)
            if reward.code
            else self._call_built_in(reward, completions, answers, seed)
            for reward in self._rewards
        }

    def _call_own(self, reward: Reward, arguments: dict[str, Any]) -> list[Score]:
        try:
            return [Score(value) for value in self._processes[reward.name].call(arguments, reward.time_limit)]
        except TimeoutError as error:
            raise InputError(f"{error}\nMake it faster, or raise its time_limit.") from None

    def _call_built_in(
        self, reward: Reward, completions: list[str], answers: list[str | None], seed: int
    ) -> list[Score]:
        name = reward.name
        if name in text.BY_NAME:
            return [Score(float(text.BY_NAME[name](completion))) for completion in completions]
        if task := CODE_TASKS.get(name):
            return _run_each(completions, task.FUNCTION, task.judge, seed)
        if name == "regex":
            return [self._match(name, completion, reward.pattern or "") for completion in completions]
        return [self._compare(name, *pair) for pair in zip(completions, answers, strict=True)]

    def _compare(self, name: str, completion: str, answer: str | None) -> Score:
        if not answer:
            return Score(None, "This row has no answer to compare with.")
        if name == "exact_match":
            return Score(float(text.exact_match(completion, answer)))
        return self._match(name, completion, answer)

    def _match(self, name: str, completion: str, against: str) -> Score:
        try:
            [value] = self._processes[name].call(
                {"completions": [completion], "against": against}, MATCH_SECONDS
            )
        except (TimeoutError, Died):
            reason = f"{name} could not judge this answer within {MATCH_SECONDS} s, so it scores 0."
            print(f"{reason} It begins: {completion[:80]!r}", flush=True)
            return Score(0.0, reason)
        return Score(value, "The row's answer holds no number." if value is None else None)


def _run_each(
    completions: list[str], function: str, judge: Callable[[str, int], Score], seed: int
) -> list[Score]:
    def run(completion: str) -> Score:
        try:
            return judge(find_code(completion, function), seed)
        except CodeFailed as failure:
            return Score(0.0, str(failure))

    with ThreadPoolExecutor(min(MAX_SANDBOXES, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(run, completions))


def weighted_sum(rewards: Sequence[Reward], scores: dict[str, float | None]) -> float:
    """One answer's reward. As in TRL, no opinion counts as 0."""
    return sum(reward.weight * (scores[reward.name] or 0.0) for reward in rewards)
