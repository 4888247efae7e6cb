"""Which charts a run has, and its measurements as they read them."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, Literal

from sqlalchemy import Select, func

from ...recipe import Task
from ...store.database import Store
from ...store.history import METRICS
from ...store.tables import Run

# Before a reward's name, in the key of its chart.
ONE_REWARD = "rewards."
STEPS_AT_ONCE = 4000


@dataclass(frozen=True)
class Chart:
    # A column of `Measurements`, or one reward.
    key: str
    title: str
    about: str = ""
    # As web/static/curves.js names them.
    unit: Literal["number", "share", "count", "scientific", "bytes"] = "number"
    smoothed: bool = True
    # The figure of an `evaluation` event to mark on it.
    held_out: str = ""
    when_empty: str = "Drawn from the first step on"


LOSS = Chart("loss", "Loss", "Lower is better", held_out="loss")
EVERY_RUN = (
    Chart("memory_bytes", "Memory", unit="bytes", smoothed=False),
    Chart("tokens_per_second", "Tokens a second", unit="count", smoothed=False),
    Chart("learning_rate", "Learning rate", unit="scientific", smoothed=False),
    Chart("grad_norm", "Gradient norm", smoothed=False),
)
DPO = (
    Chart("reward_margin", "Reward margin", "How far the chosen answers have gained"),
    Chart(
        "reward_accuracy", "Preference accuracy", "How often they have", "share", held_out="reward_accuracy"
    ),
)
GRPO = (
    Chart("completion_length", "Answer length", "In tokens"),
    Chart("cut_off_share", "Answers cut off", "At the length limit", "share"),
    Chart("no_spread_share", "No spread", "Prompts that taught nothing", "share"),
    Chart("kl", "KL divergence", "From the starting model", when_empty="Needs a KL coefficient above 0"),
)


def task_of(run: Run) -> Task:
    """Until its data has been read, a run that names no task passes for the usual one."""
    return run.recipe.task or (run.prepared.audit.task if run.prepared else "sft")


def charts_of(run: Run) -> list[Sequence[Chart]]:
    """In rows, the first of which is the main chart alone."""
    if task_of(run) != "grpo":
        return [[LOSS], DPO, EVERY_RUN] if task_of(run) == "dpo" else [[LOSS], EVERY_RUN]
    each = [
        Chart(ONE_REWARD + reward.name, reward.name, f"Before its weight of {reward.weight:g}")
        for reward in run.recipe.rewards
    ]
    return [[Chart("reward", "Reward", "Higher is better")], each, GRPO, EVERY_RUN]


def packed_curves(store: Store, run: Run, keys: list[str]) -> Iterator[bytes]:
    """A row of 32-bit floats for every step, with infinity for what was not measured.

    The browser gets them all, so that zooming and smoothing are exact and need no more requests.
    """
    query: Select[Any] = Select(*(func.coalesce(_column(key), math.inf) for key in keys))
    query = query.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id)
    with store.read() as session, session.connection().execute(query) as result:
        # The driver's own tuples: wrapping each in a Row takes longer than reading it.
        while rows := result.cursor.fetchmany(STEPS_AT_ONCE):
            yield array("f", chain.from_iterable(rows)).tobytes()


def _column(key: str) -> Any:
    if key.startswith(ONE_REWARD):
        return METRICS.c.rewards[key.removeprefix(ONE_REWARD)].as_float()
    return METRICS.c[key]


def _newest(run: Run, column: str, steps: int) -> Select[Any]:
    query: Select[Any] = Select(METRICS.c[column])
    return query.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id.desc()).limit(steps)


def recent_mean(store: Store, run: Run, column: str, steps: int) -> float | None:
    with store.read() as session:
        return session.connection().scalar(Select(func.avg(_newest(run, column, steps).subquery().c[column])))


def recent_ranks(store: Store, run: Run, steps: int) -> list[dict[str, float]]:
    """Each process's means. There are none for a run of one process."""
    with store.read() as session:
        newest = [ranks for ranks in session.connection().scalars(_newest(run, "ranks", steps)) if ranks]
    return [
        {name: fmean(step.get(name) or 0 for step in rank) for name in ("tokens", "seconds", "memory_bytes")}
        for rank in zip(*newest, strict=False)
    ]
