"""Reading a run's answers, and scoring it on another dataset."""

import shutil
from typing import Any

from pydantic import BaseModel
from sqlmodel import col, select

from ..errors import ConflictError, NotFoundError
from ..store import history
from ..store.database import Store
from ..store.tables import Scoring
from ..verdict import AnsweredRow, answered_rows
from . import records
from .datasets import add_dataset
from .runs import check_has_weights, enqueue_with_datasets, find_run, get_run


def samples_of(store: Store, run_id_or_name: str) -> list[dict[str, Any]]:
    """The newest sample answers, each with the step at which it was written."""
    with store.read() as session:
        events = history.events_of(session, find_run(session, run_id_or_name), "samples")
    return [{"step": event["step"], **sample} for event in events for sample in event["samples"]]


class AnswerPage(BaseModel):
    total: int
    answers: list[AnsweredRow]


def answers_of(store: Store, run_or_scoring_id: str, offset: int = 0, limit: int = 50) -> AnswerPage:
    """Base and tuned on each row, regressions first."""
    with store.read() as session:
        job = session.get(Scoring, run_or_scoring_id) or find_run(session, run_or_scoring_id)
    total = job.verdict.answered if job.verdict else 0
    rows = answered_rows(store.folder(job).path, offset, limit) if offset < total else []
    if limit and offset < total and not rows:
        raise NotFoundError("The answers are gone from the job's folder. Score the run again.")
    return AnswerPage(total=total, answers=rows)


def start_scoring(
    store: Store,
    run_id_or_name: str,
    dataset_source: str,
    answers: int | None = None,
    checkpoint: int | None = None,
) -> Scoring:
    """The same scoring, if it is still under way, is given back."""
    run = get_run(store, run_id_or_name)
    check_has_weights(store, run, checkpoint)
    dataset = add_dataset(store, dataset_source)
    same = {"run_id": run.id, "dataset_id": dataset.id, "answers": answers, "checkpoint": checkpoint}
    with store.write() as session:
        find_run(session, run.id)
        for earlier in session.exec(select(Scoring).filter_by(**same)):
            if earlier.active:
                return earlier
        scoring = Scoring.model_validate({**same, "dataset_name": dataset.name})
        enqueue_with_datasets(session, scoring)
    return scoring


def get_scoring(store: Store, id: str) -> Scoring:
    return records.get(store, Scoring, id)


def list_scorings(store: Store, run_id_or_name: str) -> list[Scoring]:
    """Newest first."""
    with store.read() as session:
        ours = select(Scoring).where(Scoring.run_id == find_run(session, run_id_or_name).id)
        return list(session.exec(ours.order_by(col(Scoring.created_at).desc())))


def stop_scoring(store: Store, id: str) -> Scoring:
    return records.stop(store, Scoring, id)


def delete_scoring(store: Store, id: str) -> None:
    with store.write() as session:
        scoring = records.find(session, Scoring, id)
        if scoring.active:
            raise ConflictError("This scoring is under way. Stop it, then delete it.")
        history.forget(session, scoring)
        session.delete(scoring)
    shutil.rmtree(store.folder(scoring).path, ignore_errors=True)
