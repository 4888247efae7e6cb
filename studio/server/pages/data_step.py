"""The wizard's Data step: choosing a dataset, and mapping its columns with a live preview."""

from fastapi import APIRouter, Request, UploadFile
from fastapi.responses import Response

from ...data import examples
from ...data.mapping import Mapping
from ...data.samples import SAMPLES, find_sample
from ...data.table import TableFolder
from ...errors import ConflictError, InputError
from ...jobs import datasets
from ...presets import PRESETS
from ...store.database import Store
from ...store.tables import Dataset
from ..dependencies import MAX_UPLOAD_BYTES, TheStore
from .datasets import open_table
from .drafts import Draft, TheDraft, create_draft, editing, save_values
from .recipe_form import MAPPING, as_text, form_fields, to_form
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new/{draft_id}")

HUB_FIELDS = ("source", "dataset_config", "dataset_split")
ROWS_SHOWN = 5
EXAMPLES_SHOWN = 3


@router.get("/source")
def source_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    return _show_sources(request, store, draft, {})


def _show_sources(request: Request, store: Store, draft: Draft, problems: dict[str, str]) -> Response:
    return render(
        request,
        "wizard/source.html",
        draft=draft,
        problems=problems,
        chosen=draft.dataset(store),
        samples=SAMPLES,
        presets=PRESETS.values(),
        datasets=datasets.list_datasets(store),
    )


@router.post("/upload", max_body_size=MAX_UPLOAD_BYTES)
def upload(request: Request, store: TheStore, draft: TheDraft, file: UploadFile) -> Response:
    return _use(request, store, draft, datasets.upload_dataset(store, file.filename or "", file.file))


@router.post("/source")
def choose_known(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    source = posted.get("source", "")
    dataset, sample = datasets.add_dataset(store, source), find_sample(source)
    if sample:
        task = "grpo" if sample.rewards else None
        with editing(store, draft) as draft:
            draft.values |= to_form({**dict.fromkeys(MAPPING), "task": task, "rewards": sample.rewards})
            draft.mapped = dataset.id
    return _use(request, store, draft, dataset)


@router.post("/preset")
def choose_preset(request: Request, store: TheStore, posted: Posted) -> Response:
    """In a draft of its own, so that Back finds what was entered before."""
    if (preset := PRESETS.get(posted.get("preset", ""))) is None:
        raise InputError("There is no such example. Choose one from the list.")
    recipe = preset.recipe
    dataset = datasets.add_dataset(store, recipe.dataset, recipe.dataset_config, recipe.dataset_split)
    draft = create_draft(store, to_form(recipe.model_dump() | {"dataset": dataset.id}))
    return _use(request, store, draft, dataset)


@router.post("/hub")
def choose_from_hub(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    with editing(store, draft) as draft:
        draft.hub = {name: posted.get(name, "").strip() for name in HUB_FIELDS}
    if from_htmx(request):
        return Response(status_code=204)
    source, config, split = draft.hub.values()
    try:
        if not source:
            raise InputError("Give a Hub id such as owner/name, or the path of a file.")
        dataset = datasets.add_dataset(store, source, config or None, split or None)
    except InputError as error:
        return _show_sources(request, store, draft, {"source": str(error)})
    return _use(request, store, draft, dataset)


def _use(request: Request, store: Store, draft: Draft, dataset: Dataset) -> Response:
    with editing(store, draft) as draft:
        draft.values |= {"dataset": dataset.id, "dataset_config": "", "dataset_split": ""}
    return redirect(request, draft.address("data"))


@router.get("/data")
def data_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    dataset = draft.dataset(store)
    if dataset and dataset.active:
        return render(request, "wizard/reading.html", draft=draft, dataset=dataset)
    if dataset is None or dataset.table is None:
        return redirect(request, draft.address("source"))
    table = open_table(store, dataset)
    if draft.mapped != dataset.id:
        with editing(store, draft) as draft:
            draft.values |= _first_mapping(table, draft)
            draft.mapped = dataset.id
    return render(
        request,
        "wizard/data.html",
        draft=draft,
        dataset=dataset,
        rows=table.page(0, ROWS_SHOWN),
        unreadable=table.unreadable(0, ROWS_SHOWN),
        preview=preview_of(table, draft.values),
    )


@router.post("/data")
def change_mapping(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    draft = save_values(store, draft, posted, MAPPING)
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None:
        raise ConflictError("This dataset is no longer in the studio. Choose the data again.")
    preview = preview_of(open_table(store, dataset), draft.values)
    if from_htmx(request):
        return render(request, "wizard/_mapping_feedback.html", draft=draft, preview=preview)
    return redirect(request, draft.address("data" if preview.error else "model"))


def _first_mapping(table: TableFolder, draft: Draft) -> dict[str, str]:
    """Templates written for an earlier file are kept if they fit this one, such as a corrected copy."""
    chosen = draft.values.get("prompt") or draft.values.get("task") == "grpo"
    if chosen and not preview_of(table, draft.values).error:
        return {}
    unaided = preview_of(table, {})
    proposal = unaided.proposal or Mapping(task="dpo" if unaided.task == "dpo" else None)
    return {name: as_text(getattr(proposal, name)) for name in MAPPING}


def preview_of(table: TableFolder, values: dict[str, str], shown: int = EXAMPLES_SHOWN) -> examples.Preview:
    if values.get("task") and values["task"] not in form_fields()["task"].options:
        raise InputError("There is no such task. Choose one from the list.")
    mapping = Mapping.model_validate({name: values.get(name) for name in MAPPING})
    return examples.preview(table, mapping, shown)
