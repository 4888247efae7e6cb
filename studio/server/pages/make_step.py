"""Making a dataset with a teacher, inside the wizard's Data step: the form, Try five, and the job's page."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...data.examples.layouts import holds_only_prompts
from ...data.examples.mapper import SAMPLE_ROWS, table_layout
from ...errors import ConflictError, InputError, NotFoundError
from ...grading.catalog import BUILT_INS, STARTER_CODE, STARTER_NAME
from ...models import catalog
from ...recipe import RecipeError
from ...recipe.generation import GenerationSettings
from ...service import credentials, datasets, generating
from ...service.playground import chat_models
from ...store.database import Store
from ...store.tables import Dataset, Generation
from ..dependencies import TheStore
from . import make_form
from .data_step import use_dataset
from .datasets import open_table
from .drafts import Draft, TheDraft, create_draft, editing, refuse
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new")
HOST_NOT_SEEN = "Nothing was sent, since the page had not yet named this host. If it is right, press again."


@router.get("/make")
def begin_making(request: Request, store: TheStore, dataset: str = "", generation: str = "") -> Response:
    """From outside the wizard: the form for a dataset, or the page of a job."""
    if generation:
        job = generating.get_generation(store, generation)
        return redirect(request, create_draft(store, {"dataset": job.dataset_id}).address(f"make/{job.id}"))
    return redirect(request, create_draft(store, {"dataset": dataset}).address("make"))


@router.get("/{draft_id}/make")
def make_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    source = draft.dataset(store)
    if source is None or source.table is None:
        return redirect(request, draft.address("data"))
    only_prompts = holds_only_prompts(open_table(store, source).page(0, SAMPLE_ROWS))
    values, trial = _values(store, draft, source), _trial(store, draft, source)
    return render(
        request,
        "wizard/make.html",
        draft=draft,
        source=source,
        problems=draft.refused,
        settings=GenerationSettings.model_fields,
        built_ins={name: one for name, one in BUILT_INS.items() if not (one.needs_answer and only_prompts)},
        grader_ticks=make_form.GRADER_TICKS,
        starter=(STARTER_NAME, STARTER_CODE),
        models=catalog.MODELS,
        runs=chat_models(store),
        trial=trial,
        report=trial and generating.report_of(store, trial),
        **_feedback(store, draft, values),
    )


def _values(store: Store, draft: Draft, source: Dataset) -> dict[str, str]:
    """As typed. What to make follows from the source, until it is chosen for that source."""
    values = {"teacher": "address"} | draft.making
    if draft.making_from != source.id or "make" not in values:
        layout = table_layout(open_table(store, source))
        values["make"] = "questions" if layout and layout.kind == "text" else "answers"
    return values


def _trial(store: Store, draft: Draft, source: Dataset) -> Generation | None:
    with suppress(NotFoundError):
        trial = generating.get_generation(store, draft.making_trial or "")
        return trial if trial.dataset_id == source.id else None
    return None


def _feedback(store: Store, draft: Draft, values: dict[str, str]) -> dict[str, Any]:
    return {
        "values": values,
        "recipients": [(one, one.key_in_use(store)) for one in make_form.recipients(values)],
        "hosts": make_form.hosts_in(values),
        "outdated": draft.making_trial and values != draft.making_tried,
    }


@router.post("/{draft_id}/make")
def change_making(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    values, source = make_form.typed_in(posted), posted.get("source", "")
    with editing(store, draft) as draft:
        draft.making, draft.making_from, draft.refused = values, source, {}
    if from_htmx(request):
        return render(request, "wizard/_make_feedback.html", draft=draft, **_feedback(store, draft, values))
    is_trial = posted.get("press") != "make"
    try:
        if source != draft.values.get("dataset"):
            raise ConflictError("Nothing was sent, since other data has been chosen meanwhile. Look again.")
        _keep_keys(store, values, posted)
        settings = make_form.to_settings(values, source)
        if not {*make_form.hosts_in(values).split()} <= {*posted.get("hosts", "").split()}:
            raise ConflictError(HOST_NOT_SEEN)
        job = generating.start_generation(store, settings, trial=is_trial)
    except InputError as error:
        refuse(store, draft, error.problems if isinstance(error, RecipeError) else {"start": str(error)})
        return redirect(request, draft.address("make"))
    if not is_trial:
        return redirect(request, draft.address(f"make/{job.id}"))
    with editing(store, draft) as draft:
        draft.making_trial, draft.making_tried = job.id, values
    return redirect(request, draft.address("make#tried"))


def _keep_keys(store: Store, values: dict[str, str], posted: dict[str, str]) -> None:
    """Before the other fields are checked, since a key is never put back in the form."""
    for recipient in make_form.recipients(values):
        try:
            if key := posted.get(recipient.key_field, "").strip():
                credentials.save_endpoint_key(store, recipient.endpoint.url, key)
        except InputError as error:
            raise RecipeError({recipient.key_field: str(error)}) from None


@router.post("/{draft_id}/make/forget")
def forget_key(request: Request, store: TheStore, draft: TheDraft, url: str) -> Response:
    credentials.save_endpoint_key(store, url, "")
    return redirect(request, draft.address("make"))


@router.get("/{draft_id}/make/{id}")
def show_making(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    job = generating.get_generation(store, id)
    report = generating.report_of(store, job)
    return render(request, "wizard/making.html", draft=draft, job=job, report=report)


@router.post("/{draft_id}/make/{id}/stop", status_code=204)
def stop_making(store: TheStore, draft: TheDraft, id: str) -> None:
    generating.stop_generation(store, id)


@router.post("/{draft_id}/make/{id}/resume")
def resume_making(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    return redirect(request, draft.address(f"make/{generating.resume_generation(store, id).id}"))


@router.post("/{draft_id}/make/{id}/change")
def reopen_form(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    job = generating.get_generation(store, id)
    if (values := make_form.values_of(job)) is None:
        raise InputError("This form cannot hold that job's graders. Change it with `tuneloft data generate`.")
    with editing(store, draft) as draft:
        draft.enter({"dataset": job.dataset_id})
        draft.making, draft.making_from, draft.making_trial = values, job.dataset_id, None
    return redirect(request, draft.address("make"))


@router.post("/{draft_id}/make/{id}/use")
def use_result(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    if (made := generating.get_generation(store, id).result_id) is None:
        raise ConflictError("The teacher has not finished these rows. Let it go on, then use them.")
    return use_dataset(request, store, draft, datasets.add_dataset(store, made))


@router.post("/{draft_id}/make/{id}/delete")
def delete_making(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    generating.delete_generation(store, id)
    return redirect(request, draft.address("source"))
