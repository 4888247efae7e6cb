"""Waits for a job in a terminal: shows its progress, and is its dispatcher when no server is."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from ..errors import NotFoundError, TuneloftError
from ..home import Home
from ..protocol.specs import STAGES
from ..queue.dispatcher import TICK_SECONDS, Dispatcher
from ..queue.stalls import stall_of
from ..queue.states import ON_DEVICE
from ..queue.waiting.pool import WorkerPool
from ..service import records
from ..store import history
from ..store.database import ChangeWatcher, Store
from ..store.history import Numbered
from ..store.tables import AnyJob, DataUser, Job, Run, Status
from ..tasks import TASKS
from ..tasks.base import LOSS
from ..units import duration
from .output import advice, printable, remark, remarks

# Where there is no terminal to redraw, as in a log file.
SECONDS_BETWEEN_LINES = 10

FIGURES = {
    metric.key: metric.terminal
    for task in TASKS.values()
    for metric in (LOSS, *task.metrics)
    if metric.terminal
} | {"tokens_per_second": "{:,.0f} tokens/s"}


def caught_up_store() -> Store:
    """Workers may have gone on, or ended, with no server to follow them."""
    store = Store.from_environment()
    dispatcher = Dispatcher(store, only=[])
    dispatcher.tick()
    if dispatcher.trouble:
        remark(f"What is shown of jobs at work may be out of date. {dispatcher.trouble}", "yellow")
    return store


def wait_for(
    store: Store, job: AnyJob, stop: Callable[[], object] | None = None, quiet: bool = False
) -> AnyJob:
    """The job once it has ended. Ctrl-C stops it, or calls `stop`, and goes on waiting; a second leaves."""
    stop = stop or partial(records.stop, store, type(job), job.id)
    ours = [job.id, *(job.dataset_ids if isinstance(job, DataUser) else [])]
    dispatcher, database = Dispatcher(store, ours, _pool_of(store.home)), ChangeWatcher(store)
    seen, stopping = job.last_event_id, False
    with _counting_interrupts() as interrupts, _Display(quiet) as display:
        while job.active:
            if len(interrupts) > 1:
                raise TuneloftError("The job is still stopping, and will do so by itself.")
            dispatcher.tick()
            display.warn(dispatcher.trouble)
            if database.changed():
                job, events = _news(store, job, seen)
                seen = events[-1].id if events else seen
                display.show(job, events)
            if interrupts and job.active and not stopping:
                stopping = True
                stop()
            elif job.active:
                time.sleep(TICK_SECONDS)
    # An import that was stopped with the job has yet to be told.
    dispatcher.tick()
    return job


@cache
def _pool_of(home: Home) -> WorkerPool:
    """One for all of a command's jobs, such as a sweep's runs. Its workers leave when the command ends."""
    return WorkerPool(home)


def _news(store: Store, job: AnyJob, after: int) -> tuple[AnyJob, list[Numbered]]:
    with store.read() as session:
        if (current := session.get(type(job), job.id)) is None:
            raise NotFoundError("The job was deleted in the studio.")
        return current, history.events_after(session, job.id, after)


@contextmanager
def _counting_interrupts() -> Iterator[list[int]]:
    """Counted and not raised, so that none lands between launching a worker and writing its pid down."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


class _Display:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=remarks,
            transient=True,
            refresh_per_second=4,
            disable=not remarks.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        self._last_line = time.monotonic()
        self._metric: dict[str, Any] | None = None
        self._introduced = False
        self._warnings: set[str] = set()

    def __enter__(self) -> "_Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def warn(self, text: str | None) -> None:
        if text and text not in self._warnings:
            self._warnings.add(text)
            remark(text, "yellow")

    def show(self, job: Job, events: list[Numbered]) -> None:
        if isinstance(job, Run) and job.prepared and not self._introduced:
            self._introduced = True
            plan = job.prepared.plan
            what = f"{job.total_steps:,} steps of {job.method} on {plan.device.name}"
            remark(f"{job.name} ({job.id}): {what}, about {duration(plan.execution.seconds)}.", "bold")
        for event in events:
            self._tell(event)
        text, done, total = self._describe(job)
        if stall := stall_of(job):
            self.warn(f"The job makes no progress. {stall.advice}")
        self._bar.update(self._task, description=printable(text), completed=done)
        # `update` cannot take a total away, and a bar without one pulses.
        self._bar.tasks[0].total = total or None
        if self._bar.disable and job.active and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            remark(text)

    def _tell(self, event: Numbered) -> None:
        data = event.data
        if event.kind == "metric":
            self._metric = data
        elif event.kind == "note" and not self._quiet:
            remark(advice(data["text"], data.get("fix")), "yellow" if data["level"] == "warning" else None)
        elif event.kind == "engine":
            remark(f"Engine: {data['name']}. {data['reason']}")
        elif event.kind == "evaluation" and data["loss"] is not None:
            accuracy = data.get("reward_accuracy")
            preferred = "" if accuracy is None else f", preference accuracy {accuracy:.1%}"
            remark(f"Held-out loss at step {data['step']:,}: {data['loss']:.4f}{preferred}")

    def _describe(self, job: Job) -> tuple[str, int, int]:
        if job.stopping:
            return "Stopping with a checkpoint" if job.stage == "train" else "Stopping", 0, 0
        if progress := job.progress:
            share = f" {progress['done'] / progress['total']:.0%}" if progress["total"] else ""
            return progress["stage"] + share, progress["done"], progress["total"]
        if isinstance(job, Run) and job.cluster_job and job.cluster_job.state == "waiting":
            return f"Waiting for the cluster. {job.cluster_job.detail}".strip(), 0, 0
        if job.status == Status.queued and job.stage in ON_DEVICE:
            return "Waiting for the device", 0, 0
        if not isinstance(job, Run) or self._metric is None:
            return STAGES[job.stage].doing, 0, 0
        left = f", {duration(job.seconds_left)} left" if job.seconds_left else ""
        text = f"Step {job.step:,}/{job.total_steps:,}, {describe_step(self._metric)}{left}"
        return text, job.step, job.total_steps or 0


def describe_step(metric: dict[str, Any]) -> str:
    """The loss is left out beside a figure that says better how well the run learns."""
    shown = {key for key in FIGURES if metric.get(key) is not None}
    if any(task.main_metric in shown - {LOSS.key} for task in TASKS.values()):
        shown.discard(LOSS.key)
    return ", ".join(shape.format(metric[key]) for key, shape in FIGURES.items() if key in shown)
