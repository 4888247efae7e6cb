"""What a run gets wrong: its answers, its suspect rows, and its evaluation on another dataset."""

from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Form, Request, UploadFile
from fastapi.responses import Response

from ...errors import ConflictError, InputError
from ...models.hub_address import hub_address
from ...service import datasets, evaluations, exports, records, runs
from ...service.answers import EVERY_ANSWER, open_answers
from ...service.suspects import suspects_of
from ...store import history
from ...store.database import Store
from ...store.tables import Evaluation
from ...tasks import TASKS
from ..dependencies import Count, TheStore
from .answers import AnswerLinks, Wanted, listing, whole_number
from .rendering import PAGE_SIZE, Posted, redirect, render
from .runs import task_of

router = APIRouter()


@router.get("/runs/{id}/answers")
def show_answers(
    request: Request, store: TheStore, id: str, offset: Count = 0, wanted: Wanted = EVERY_ANSWER
) -> Response:
    run = runs.get_run(store, id)
    links = AnswerLinks(f"/runs/{run.id}/answers", f"/api/runs/{run.id}/answers", {})
    answers = listing(store, open_answers(store, run.id), links, wanted, offset)
    return render(request, "verdicts/answers.html", run=run, **answers)


@router.get("/runs/{id}/suspects")
def show_suspects(request: Request, store: TheStore, id: str, offset: Count = 0) -> Response:
    run = runs.get_run(store, id)
    found = suspects_of(store, run.id)
    return render(
        request,
        "verdicts/suspects.html",
        run=run,
        task=TASKS[task_of(run)],
        found=found,
        unlikely=found.unlikely[offset : offset + PAGE_SIZE + 1],
        offset=offset,
    )


@router.get("/runs/{id}/score")
def evaluation_form(request: Request, store: TheStore, id: str, checkpoint: str = "") -> Response:
    gone = checkpoint and checkpoint not in map(str, exports.kept_checkpoints(store, id))
    problem = "That checkpoint is no longer kept. Choose other weights to score." if gone else None
    return _show_form(request, store, id, {"checkpoint": checkpoint}, problem)


def _show_form(
    request: Request, store: Store, id: str, values: Mapping[str, str], problem: str | None = None
) -> Response:
    return render(
        request,
        "verdicts/score.html",
        run=runs.get_run(store, id),
        datasets=datasets.list_datasets(store),
        checkpoints=exports.kept_checkpoints(store, id),
        other_evaluations=runs.jobs_of(store, Evaluation, id),
        values=values,
        problem=problem,
    )


@router.post("/runs/{id}/score/upload")
def upload(
    request: Request,
    store: TheStore,
    id: str,
    file: UploadFile,
    answers: Annotated[str, Form()] = "",
    checkpoint: Annotated[str, Form()] = "",
) -> Response:
    run, choices = runs.get_run(store, id), _choices(answers, checkpoint)
    dataset = datasets.upload_dataset(store, file.filename or "", file.file)
    # If it cannot be read, the evaluation's page says why.
    evaluation = evaluations.start_evaluation(store, run.id, dataset.id, *choices)
    return redirect(request, f"/scorings/{evaluation.id}")


@router.post("/runs/{id}/score")
def start_evaluation(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    try:
        if not (source := posted.get("source", "").strip() or posted.get("dataset")):
            raise InputError("Choose a dataset, or give a path or a Hub id.")
        if posted.get("dataset") not in (None, "", source):
            raise InputError("Choose a dataset, or give a path or a Hub id, but not both.")
        config, split = (posted.get(name, "").strip() for name in ("dataset_config", "dataset_split"))
        if address := hub_address(source, of_dataset=True):
            source, config, split = address.id, config or address.config or "", split or address.split or ""
        choices = _choices(posted.get("answers", ""), posted.get("checkpoint", ""))
        evaluation = evaluations.start_evaluation(store, id, source, *choices, config or None, split or None)
    except (InputError, ConflictError) as error:
        return _show_form(request, store, id, posted, str(error))
    return redirect(request, f"/scorings/{evaluation.id}")


def _choices(answers: str, checkpoint: str) -> tuple[int | None, int | None]:
    return whole_number(answers, "the rows to answer"), whole_number(checkpoint, "the checkpoint's step")


@router.get("/scorings/{id}")
def show_evaluation(
    request: Request, store: TheStore, id: str, offset: Count = 0, wanted: Wanted = EVERY_ANSWER
) -> Response:
    evaluation = records.get(store, Evaluation, id)
    links = AnswerLinks(f"/scorings/{evaluation.id}", f"/api/scorings/{evaluation.id}/answers", {})
    answers = listing(store, open_answers(store, id), links, wanted, offset) if evaluation.verdict else {}
    return render(
        request,
        "verdicts/evaluation.html",
        evaluation=evaluation,
        run=runs.get_run(store, evaluation.run_id),
        notes=history.notes_of(store, evaluation),
        **answers,
    )


@router.post("/scorings/{id}/stop", status_code=204)
def stop_evaluation(store: TheStore, id: str) -> None:
    records.stop(store, Evaluation, id)


@router.post("/scorings/{id}/delete")
def delete_evaluation(request: Request, store: TheStore, id: str) -> Response:
    evaluation = records.get(store, Evaluation, id)
    evaluations.delete_evaluation(store, id)
    return redirect(request, f"/runs/{evaluation.run_id}/score")
