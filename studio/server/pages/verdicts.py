"""Answers side by side, and scoring a run on another dataset."""

from collections.abc import Mapping

from fastapi import APIRouter, Request, UploadFile
from fastapi.responses import Response

from ...errors import ConflictError, InputError
from ...jobs import datasets, exports, runs, verdicts
from ...store import history
from ...store.database import Store
from ..dependencies import MAX_UPLOAD_BYTES, TheStore
from ..parameters import Count
from .rendering import PAGE_SIZE, Posted, redirect, render

router = APIRouter()


@router.get("/runs/{id}/answers")
def show_answers(request: Request, store: TheStore, id: str, offset: Count = 0) -> Response:
    run = runs.get_run(store, id)
    if run.verdict is None:
        raise ConflictError(f"{run.name} has no verdict. Once it has finished, score it on a dataset.")
    answers = verdicts.answers_of(store, run.id, offset, PAGE_SIZE + 1).answers
    return render(request, "verdicts/answers.html", run=run, answers=answers, offset=offset)


@router.get("/runs/{id}/score")
def scoring_form(request: Request, store: TheStore, id: str, checkpoint: str = "") -> Response:
    return _show_form(request, store, id, {"checkpoint": checkpoint})


def _show_form(
    request: Request, store: Store, id: str, values: Mapping[str, str], problem: str | None = None
) -> Response:
    return render(
        request,
        "verdicts/score.html",
        run=runs.get_run(store, id),
        datasets=datasets.list_datasets(store),
        checkpoints=exports.kept_checkpoints(store, id),
        scorings=verdicts.list_scorings(store, id),
        values=values,
        problem=problem,
    )


@router.post("/runs/{id}/score/upload", max_body_size=MAX_UPLOAD_BYTES)
def upload(request: Request, store: TheStore, id: str, file: UploadFile) -> Response:
    run = runs.get_run(store, id)
    dataset = datasets.upload_dataset(store, file.filename or "", file.file)
    # If it cannot be read, the scoring's page says why.
    scoring = verdicts.start_scoring(store, run.id, dataset.id)
    return redirect(request, f"/scorings/{scoring.id}")


@router.post("/runs/{id}/score")
def start_scoring(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    try:
        if not (source := posted.get("source", "").strip() or posted.get("dataset")):
            raise InputError("Choose a dataset, or give a path or a Hub id.")
        answers = _whole_number(posted.get("answers", ""), "the rows to answer")
        checkpoint = _whole_number(posted.get("checkpoint", ""), "the checkpoint's step")
        scoring = verdicts.start_scoring(store, id, source, answers, checkpoint)
    except (InputError, ConflictError) as error:
        return _show_form(request, store, id, posted, str(error))
    return redirect(request, f"/scorings/{scoring.id}")


def _whole_number(text: str, what: str) -> int | None:
    if not (digits := text.strip()):
        return None
    if not (digits.isdecimal() and len(digits) < 10):
        raise InputError(f"Give {what} in digits, such as 100.")
    return int(digits)


@router.get("/scorings/{id}")
def show_scoring(request: Request, store: TheStore, id: str, offset: Count = 0) -> Response:
    scoring = verdicts.get_scoring(store, id)
    return render(
        request,
        "verdicts/scoring.html",
        scoring=scoring,
        run=runs.get_run(store, scoring.run_id),
        notes=history.notes_of(store, scoring),
        answers=verdicts.answers_of(store, id, offset, PAGE_SIZE + 1).answers,
        offset=offset,
    )


@router.post("/scorings/{id}/stop")
def stop_scoring(store: TheStore, id: str) -> Response:
    verdicts.stop_scoring(store, id)
    return Response(status_code=204)


@router.post("/scorings/{id}/delete")
def delete_scoring(request: Request, store: TheStore, id: str) -> Response:
    scoring = verdicts.get_scoring(store, id)
    verdicts.delete_scoring(store, id)
    return redirect(request, f"/runs/{scoring.run_id}/score")
