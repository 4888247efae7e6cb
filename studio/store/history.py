"""What has happened to a job: one numbered sequence of metrics and other events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import union
from sqlmodel import Session, col, delete, func, insert, select

from ..protocol.events import StepMetrics
from ..protocol.verdict import Verdict
from ..tasks import task_named
from .database import Store
from .tables import Job, Run, StoredEvent, StoredMetric

# How many of the newest events of a kind are worth replaying. Other kinds are all kept.
KEPT = {"status": 1, "progress": 1, "checkpoint": 1, "samples": 1, "log": 200}
COMMON = list(StepMetrics.model_fields)
METRICS = StoredMetric.metadata.tables["metric"]
_step_of_event = func.json_extract(StoredEvent.data, "$.step")


def record(session: Session, job: Job, kind: str, data: dict[str, Any]) -> None:
    job.last_event_id += 1
    session.add(StoredEvent(job_id=job.id, id=job.last_event_id, kind=kind, data=data))
    if kind in KEPT:
        same = (col(StoredEvent.job_id) == job.id, col(StoredEvent.kind) == kind)
        older = select(StoredEvent.id).where(*same).order_by(col(StoredEvent.id).desc()).offset(KEPT[kind])
        session.exec(delete(StoredEvent).where(*same, col(StoredEvent.id).in_(older)))


def record_status(session: Session, job: Job) -> None:
    fields = {"status", "stage", "stopping", "error", "step", "total_steps", "cluster_job"}
    record(session, job, "status", job.model_dump(mode="json", include=fields))


def record_metrics(session: Session, run: Run, steps: list[dict[str, Any]]) -> None:
    """Consecutive steps, as the worker reported them."""
    if steps[0]["step"] <= run.step:
        rewind(session, run, steps[0]["step"] - 1)
    rows = [
        {"run_id": run.id, "event_id": id, **_as_columns(step)}
        for id, step in enumerate(steps, start=run.last_event_id + 1)
    ]
    session.exec(insert(METRICS), params=rows)
    last = steps[-1]
    run.last_event_id += len(steps)
    run.step, run.loss, run.seconds_left = last["step"], last.get("loss"), last.get("seconds_left")
    run.total_steps = last.get("total_steps") or run.total_steps
    run.progress = None


def _as_columns(step: dict[str, Any]) -> dict[str, Any]:
    extras = {name: value for name, value in step.items() if name not in COMMON and value is not None}
    return {**{name: step.get(name) for name in COMMON}, "extras": extras or None}


def record_evaluation(session: Session, run: Run, data: dict[str, Any]) -> None:
    """A resumed run may measure a step again. The later figure stands."""
    earlier = delete(StoredEvent).filter_by(job_id=run.id, kind="evaluation")
    session.exec(earlier.where(_step_of_event == data["step"]))
    record(session, run, "evaluation", data)
    run.held_out_loss = data["loss"]


def record_verdict(run: Run, verdict: Verdict) -> None:
    run.verdict, run.verdict_outcome, run.verdict_sentence = verdict, verdict.conclusion, verdict.sentence


def rewind(session: Session, run: Run, step: int) -> None:
    session.exec(
        delete(StoredMetric).where(col(StoredMetric.run_id) == run.id, col(StoredMetric.step) > step)
    )
    of_a_step = col(StoredEvent.kind).in_(["evaluation", "samples"])
    session.exec(
        delete(StoredEvent).where(col(StoredEvent.job_id) == run.id, of_a_step, _step_of_event > step)
    )
    record(session, run, "rewind", {"step": step})
    newest = select(StoredMetric.loss).filter_by(run_id=run.id).order_by(col(StoredMetric.event_id).desc())
    measured = events_of(session, run, "evaluation")
    run.step, run.loss = step, session.exec(newest.limit(1)).first()
    run.held_out_loss = measured[-1]["loss"] if measured else None


def forget(session: Session, job: Job) -> None:
    session.exec(delete(StoredEvent).where(col(StoredEvent.job_id) == job.id))


def events_of(session: Session, job: Job, kind: str) -> list[dict[str, Any]]:
    found = select(StoredEvent).filter_by(job_id=job.id, kind=kind).order_by(col(StoredEvent.id))
    return [event.data for event in session.exec(found)]


def notes_of(store: Store, job: Job) -> list[dict[str, Any]]:
    with store.read() as session:
        return events_of(session, job, "note")


def metrics_of(session: Session, run: Run, points: int | None = None) -> list[dict[str, Any]]:
    """A row for each step, or about `points` rows that keep every stretch's extremes."""
    held_out = {row["step"]: row["loss"] for row in events_of(session, run, "evaluation")}
    query = _measurements(run.id)
    if points is not None and run.step > points:
        query = query.where(METRICS.c.event_id.in_(_extremes(run, points)))
    rows = [_by_name(row) for row in session.connection().execute(query)]
    for row in rows:
        if row["step"] in held_out:
            row["held_out_loss"] = held_out[row["step"]]
    return rows


def _measurements(run_id: str) -> Any:
    """Plain rows: a long run has too many to make objects of."""
    columns = METRICS.c
    query = METRICS.select().with_only_columns(columns.event_id, columns.extras, *columns[*COMMON])
    return query.where(columns.run_id == run_id).order_by(columns.event_id)


def _by_name(row: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(COMMON, row[2:], strict=True)) | (row[1] or {})


def extra_numbers(session: Session, run: Run) -> list[str]:
    """The names of the run's metrics that not every run has, and that are plain numbers."""
    each = func.json_each(METRICS.c.extras).table_valued("key", "type", joins_implicitly=True)
    names = select(each.c.key).where(METRICS.c.run_id == run.id, each.c.type.in_(["integer", "real"]))
    return list(session.exec(names.distinct()))


def token_totals(session: Session, run: Run) -> tuple[int, int]:
    """The tokens in the run's steps so far, and how many of them were computed. Older runs give zeros."""
    computed = METRICS.c.extras["computed_tokens"].as_integer()
    sums = select(func.sum(METRICS.c.tokens), func.sum(computed))
    tokens, done = session.exec(sums.where(METRICS.c.run_id == run.id, computed.is_not(None))).one()
    return tokens or 0, done or 0


def _extremes(run: Run, points: int) -> Any:
    columns = METRICS.c
    name = task_named(run.prepared.audit.task if run.prepared else None).main_metric
    main = columns[name] if name in COMMON else func.json_extract(columns.extras, f"$.{name}")
    kept = [func.min(main), func.max(main), func.max(columns.grad_norm)]
    stretch = columns.step // -(-run.step * len(kept) // points)
    ours = columns.run_id == run.id
    # Beside min() or max(), SQLite gives the other columns of the row that has it.
    picks = [select(columns.event_id, extreme).where(ours).group_by(stretch).subquery() for extreme in kept]
    ends = [select(end(columns.event_id)).where(ours) for end in (func.min, func.max)]
    return union(*(select(pick.c.event_id) for pick in picks), *ends)


@dataclass(frozen=True)
class Numbered:
    id: int
    kind: str
    data: dict[str, Any]


def events_after(session: Session, job_id: str, after: int, limit: int = 2000) -> list[Numbered]:
    others = (
        select(StoredEvent)
        .where(StoredEvent.job_id == job_id, StoredEvent.id > after)
        .order_by(col(StoredEvent.id))
    )
    events = [Numbered(event.id, event.kind, event.data) for event in session.exec(others.limit(limit))]
    metrics = _measurements(job_id).where(METRICS.c.event_id > after).limit(limit)
    events += [
        Numbered(row.event_id, "metric", _by_name(row)) for row in session.connection().execute(metrics)
    ]
    return sorted(events, key=lambda event: event.id)[:limit]
