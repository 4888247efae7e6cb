"""Measures a run's steps: their time, the time that is left, and memory."""

import resource
import time
from collections import deque
from math import ceil

import psutil
import torch

from ...planning.steps import Steps

RECENT_STEPS = 200


class Moment:
    """When all the work that has been queued so far is done, which on a GPU may be yet to come."""

    def __init__(self) -> None:
        self._on_the_host, self._event = time.perf_counter(), None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until this moment has come."""
        if self._event:
            self._event.synchronize()
        if not (self._event and earlier._event):
            return self._on_the_host - earlier._on_the_host
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Meter:
    def __init__(self, steps: Steps, total_steps: int, eval_steps: int) -> None:
        self._steps, self._total_steps, self._eval_steps = steps, total_steps, eval_steps
        self._total_tokens = steps.tokens_before(total_steps)
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self._steps_timed = 0
        self._last = Moment()
        self.evaluation_seconds = 0.0

    def restart(self) -> None:
        """After work that is not a step's: evaluating or saving."""
        self._last = Moment()

    def step_done(self, step: int, written: int | None = None, end: Moment | None = None) -> dict[str, float]:
        """The figures for a step, counted from 1. `written` is GRPO's tokens, which the plan only guesses."""
        end = end or Moment()
        seconds, self._last = end.seconds_since(self._last), end
        tokens = sum(self._steps.row_lengths(step - 1))
        self._steps_timed += 1
        if self._steps_timed == 2:  # The first step also set up the optimizer.
            self._recent.clear()
            self._timed_tokens, self._timed_seconds = 0, 0.0
        self._recent.append((tokens, seconds))
        self._timed_tokens += tokens
        self._timed_seconds += seconds

        # By tokens and not by steps, because steps differ several times over in size.
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        training_left = (
            (self._total_tokens - self._steps.tokens_before(step)) * recent_seconds / recent_tokens
        )
        evaluations_left = ceil((self._total_steps - step) / self._eval_steps)
        return {
            "tokens": written or tokens,
            "seconds": seconds,
            "tokens_per_second": (written or tokens) / seconds,
            "seconds_left": training_left + evaluations_left * self.evaluation_seconds,
            "memory_bytes": memory_in_use(),
        }

    @property
    def whole_run_seconds(self) -> float | None:
        """The time of all the run's steps, at the pace of those that this process took."""
        return self._total_tokens * self._timed_seconds / self._timed_tokens if self._timed_tokens else None


def memory_in_use() -> int:
    """What torch holds of the GPU's memory, or the process of RAM."""
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else psutil.Process().memory_info().rss


def peak_memory() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
