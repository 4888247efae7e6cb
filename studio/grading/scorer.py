"""Scores a batch of answers with a recipe's rewards or graders. One that may take too long gets a process."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any

from ..errors import InputError
from ..recipe.reward import Reward, Score
from . import game_2048, matrix_product, text
from .catalog import Noun, check_rewards, describe_line
from .channel import Channel
from .judge import KEY_VARIABLE, Judge, Tick
from .printout import SHOWN_CHARACTERS, Printout
from .sandbox import CodeFailed, find_code

SECRETS = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "TUNELOFT_TOKEN",
    "TEACHER_API_KEY",
    "OUTSIDE_API_KEY",
    KEY_VARIABLE,
)
# For the code's imports, on top of its time limit.
LOAD_SECONDS = 60
MAX_REPLY_BYTES = 2**24
# Each has FUNCTION, the name that the model must define, and `judge(code, seed)`.
CODE_TASKS = {"play_2048": game_2048, "matrix_product": matrix_product}
MAX_SANDBOXES = 8
# For one answer. math-verify's first use is slow, so it is part of loading.
MATCH_SECONDS = 3
MATCHERS = {
    "regex": f"from {__package__}.text import regex",
    "correct_number": f"from {__package__}.text import correct_number\n"
    "import logging; logging.disable(); correct_number(['$x$'], 'y')",
}


class Died(InputError):
    pass


class FunctionProcess:
    """Starts at the first call, and again after a call that ended it. Its globals last in between."""

    def __init__(self, name: str, code: str, noun: Noun = "reward") -> None:
        self._name, self._code, self._noun = name, code, noun
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self.printout = Printout(name)

    def call(self, arguments: dict[str, Any], seconds: float) -> list[float | None]:
        """Raises TimeoutError, or an InputError that points to the line."""
        if self._running is None:
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.function_host"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name not in SECRETS},
                process_group=0,
            )
            assert child.stderr
            self.printout.follow(child.stderr)
            self._running = child, Channel(child, MAX_REPLY_BYTES)
            self._ask({"name": self._name, "code": self._code}, max(seconds, LOAD_SECONDS))
        scores: list[float | None] = self._ask({"arguments": arguments}, seconds)
        return scores

    def _ask(self, request: dict[str, Any], seconds: float) -> Any:
        assert self._running
        child, channel = self._running
        # The host interrupts itself at the limit, to say where it was. Some code does not let it.
        deadline = time.monotonic() + seconds + 1
        try:
            channel.send({**request, "seconds": seconds}, deadline)
            reply = json.loads(channel.receive(deadline))
        except TimeoutError:
            reply = {"timed_out": True, "line": None}
        except EOFError:
            self.close()
            raise Died(
                f"The {self._noun} {self._name} ended its process (status {child.returncode}). "
                "Check that it does not exit, crash or run out of memory."
            ) from None
        if "value" in reply:
            return reply["value"]
        self.close()
        if reply.get("timed_out"):
            problem = f"still running after {seconds:g} s."
            raise TimeoutError(describe_line(self._name, self._code, reply["line"], problem, self._noun))
        raise InputError(describe_line(self._name, self._code, reply["line"], reply["problem"], self._noun))

    def close(self) -> None:
        if self._running:
            (child, channel), self._running = self._running, None
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            channel.close()
            self.printout.finish()


class Scorer(AbstractContextManager["Scorer"]):
    """A context manager, because some rewards keep a process."""

    def __init__(self, rewards: Sequence[Reward], noun: Noun = "reward", tick: Tick | None = None) -> None:
        """`tick` is called while a judge is waited for."""
        check_rewards(rewards, has_answers=True, noun=noun)
        self._judges = {reward.name: Judge(reward, tick) for reward in rewards if reward.is_judge}
        self._rewards = rewards
        self._processes = {
            reward.name: FunctionProcess(reward.name, code, noun)
            for reward in rewards
            if not reward.is_judge and (code := reward.code or MATCHERS.get(reward.name))
        }

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.close()
        for judge in self._judges.values():
            judge.close()

    def printed(self) -> str:
        """The start of what the user's functions printed. It is whole once the scorer is closed."""
        own = (self._processes[reward.name].printout for reward in self._rewards if reward.code)
        text = "".join(printout.start for printout in own)
        return (
            text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}\n[The rest is not shown.]"
        )

    def judge(
        self,
        prompts: list[list[dict[str, Any]]],
        completions: list[str],
        completion_ids: list[list[int]] | None,
        columns: dict[str, list[Any]],
        seed: int,
    ) -> dict[str, list[Score]]:
        """Unweighted, by the reward's name. Every list has an item for each completion.

        `columns["answer"]` holds the rows' answers. `seed` fixes the inputs that a model's code is run on.
        """
        answers = columns.get("answer") or [None] * len(completions)
        arguments = {
            **columns,
            "answer": answers,
            "prompts": prompts,
            "completions": [[{"role": "assistant", "content": content}] for content in completions],
            "completion_ids": completion_ids,
        }
        scores = {}
        for reward in self._rewards:
            if judge := self._judges.get(reward.name):
                scores[reward.name] = given = judge.score(prompts, completions, answers)
                if unread := [score.reason for score in given if score.value is None]:
                    print(f"{reward.name} left {len(unread):,} answers unscored. {unread[0]}", flush=True)
            elif reward.code:
                scores[reward.name] = self._call_own(reward, arguments)
            else:
                scores[reward.name] = self._call_built_in(reward, completions, answers, seed)
        return scores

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
        if name not in text.WITH_ANSWER:
            return self._match(name, completion, answer)
        if (value := text.WITH_ANSWER[name](completion, answer)) is None:
            return Score(None, "The row's answer is not JSON, or not a call that can be read.")
        return Score(float(value))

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
