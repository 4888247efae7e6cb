"""Runs as lists show them: searched and sorted, with a small curve and a score, and those at work now."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, case, func, or_, text
from sqlmodel import Session, select

from ..hardware.device import Device
from ..protocol.verdict import Comparison, Verdict
from ..queue import devices, states
from ..store.database import Store
from ..store.tables import ACTIVE, Run, RunSummary, Status, run_summaries

RUNS = Run.metadata.tables["run"]
SortKey = Literal["created", "name", "score", "held_out_loss", "steps"]
StatusFilter = Literal["", "active", "finished", "stopped", "failed"]

ACTIVE_SHOWN, RECENT_SHOWN = 3, 6
CURVE_POINTS = 32
MOST_STEPS_AVERAGED = 20
MOST_WORDS = 20
# Each point is one seek in the table's key, so a long run costs no more than a short one.
_CURVE = text("""
    SELECT (SELECT avg(figure) FROM (
        SELECT coalesce(json_extract(extras, '$.reward'), loss) AS figure FROM metric
        WHERE run_id = :run AND event_id >= mark.value ORDER BY event_id LIMIT :steps
    )) FROM json_each(:marks) AS mark
""")
_ENDS = text("""
    SELECT (SELECT min(event_id) FROM metric WHERE run_id = :run),
           (SELECT max(event_id) FROM metric WHERE run_id = :run)
""")


@dataclass(frozen=True)
class ListedRun:
    run: RunSummary
    # The reward if it has one, or else the loss, from the first step to the latest.
    curve: list[float]
    # By the measure that suits its answers. None if only the loss was measured.
    score: Comparison | None


def search_runs(
    store: Store, words: str, status: StatusFilter, order: SortKey, ascending: bool, limit: int, offset: int
) -> list[ListedRun]:
    """Those that have each of the words somewhere. Runs that lack the figure to sort by come last."""
    query = run_summaries().add_columns(RUNS.c.verdict).where(*_matching(words))
    if status:
        query = query.where(RUNS.c.status.in_(ACTIVE if status == "active" else [Status(status)]))
    keys = ((key.asc() if ascending else key.desc()).nulls_last() for key in _sort_keys(order))
    query = query.order_by(*keys, RUNS.c.created_at.desc()).limit(limit).offset(offset)
    with store.read() as session:
        found = [
            (RunSummary(**row), row["verdict"]) for row in session.connection().execute(query).mappings()
        ]
        return [ListedRun(run, _curve(session, run), _score(verdict)) for run, verdict in found]


def count_runs(store: Store, words: str = "") -> Counter[str]:
    """How many each filter leaves."""
    query = select(Run.status, func.count()).where(*_matching(words)).group_by(Run.status)
    counts: Counter[str] = Counter()
    with store.read() as session:
        for status, count in session.exec(query):
            counts.update({"": count, "active" if status in ACTIVE else str(status): count})
    return counts


def _matching(words: str) -> list[ColumnElement[bool]]:
    columns = [RUNS.c[name] for name in ("name", "model", "dataset_name", "method", "user_notes", "id")]
    return [
        or_(*(column.icontains(word, autoescape=True) for column in columns))
        for word in words.split(maxsplit=MOST_WORDS)
    ]


def _sort_keys(order: SortKey) -> list[ColumnElement[Any]]:
    if order == "score":
        verdict = case((func.json_valid(RUNS.c.verdict), RUNS.c.verdict))
        measure = func.nullif(func.json_extract(verdict, "$.measure"), "loss")
        # Figures of different measures cannot be ranked against each other.
        return [measure, func.json_extract(verdict, func.printf("$.tuned.%s", func.ifnull(measure, "none")))]
    if order == "name":
        return [func.lower(RUNS.c.name)]
    return [RUNS.c[{"created": "created_at", "steps": "step"}.get(order, order)]]


def _score(verdict: Verdict | None) -> Comparison | None:
    if verdict is None or verdict.measure == "loss":
        return None
    return next((one for one in verdict.comparisons if one.name == verdict.measure), None)


def _curve(session: Session, run: RunSummary) -> list[float]:
    first, last = session.connection().execute(_ENDS, {"run": run.id}).one()
    if first == last:
        return []
    points = max(2, min(CURVE_POINTS, run.step))
    marks = [first + (last - first) * point // (points - 1) for point in range(points)]
    steps = max(1, min(MOST_STEPS_AVERAGED, run.step // points))
    means = session.connection().scalars(_CURVE, {"run": run.id, "marks": json.dumps(marks), "steps": steps})
    return [mean for mean in means if mean is not None]


@dataclass(frozen=True)
class Activity:
    # Those that train come first, and then the queue in its order.
    active: list[RunSummary]
    more_active: int
    # What else holds a device, such as an export.
    other_jobs: list[devices.Holder]
    recent: list[RunSummary]
    devices: list[Device]


def activity(store: Store) -> Activity:
    is_active = RUNS.c.status.in_(ACTIVE)
    queue = run_summaries().where(is_active).order_by(RUNS.c.status != Status.running, RUNS.c.queued_at)
    ended = run_summaries().where(~is_active).order_by(RUNS.c.created_at.desc()).limit(RECENT_SHOWN)
    with store.read() as session:
        active, recent = (
            [RunSummary(**row) for row in session.connection().execute(query).mappings()]
            for query in (queue, ended)
        )
        holding = (job for job in states.active_jobs(session) if job.cards and not isinstance(job, Run))
        others = [devices.describe(session, job) for job in holding]
    more = len(active[ACTIVE_SHOWN:])
    return Activity(active[:ACTIVE_SHOWN], more, others, recent, list(devices.pool().values()))
