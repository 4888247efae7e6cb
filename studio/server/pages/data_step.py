"""The wizard's Data step: choosing a dataset, and saying which of its columns go where."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, UploadFile
from fastapi.responses import Response

from ...data.examples.layouts import holds_only_prompts
from ...data.examples.mapper import SAMPLE_ROWS
from ...data.samples import find_sample
from ...data.table import TableFolder
from ...errors import InputError
from ...hardware.detect import training_device
from ...models.catalog import suggest_model, suggest_model_that_sees
from ...models.hub_address import hub_address
from ...recipe.presets import PRESETS
from ...service import datasets, generating, images
from ...store.database import Store
from ...store.tables import Dataset
from ...tasks import FEEDBACK_TASK, REWARDED_TASK
from ..dependencies import Count, TheStore
from . import proposals
from .column_roles import roles_in, with_role
from .datasets import open_table
from .drafts import Draft, TheDraft, create_draft, editing, refuse, save_values
from .goals import GOALS, examples_for
from .images import has_web_images, with_images
from .proposals import EXAMPLES_SHOWN, preview_of
from .recipe_form import MAPPING, to_form
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new")
HUB_FIELDS = ("source", "dataset_config", "dataset_split")
ROWS_SHOWN = 5


@router.get("/{draft_id}/source")
def source_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    return render(
        request,
        "wizard/source.html",
        draft=draft,
        problems=draft.refused,
        chosen=draft.dataset(store),
        goals=GOALS,
        examples=examples_for(training_device()),
        datasets=datasets.list_datasets(store),
        generations=generating.list_generations(store),
    )


@router.post("/{draft_id}/upload")
def upload(request: Request, store: TheStore, draft: TheDraft, file: list[UploadFile]) -> Response:
    return use_dataset(request, store, draft, datasets.upload_files(store, file))


@router.post("/{draft_id}/source")
def choose_known(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    source = posted.get("source", "")
    return use_dataset(request, store, draft, datasets.add_dataset(store, source), source)


@router.post("/{draft_id}/preset")
def choose_preset(request: Request, store: TheStore, posted: Posted) -> Response:
    """In a draft of its own, so that Back finds what was entered before."""
    if (preset := PRESETS.get(posted.get("preset", ""))) is None:
        raise InputError("There is no such example. Choose one from the list.")
    recipe = preset.recipe
    dataset = datasets.add_dataset(store, recipe.dataset, recipe.dataset_config, recipe.dataset_split)
    with editing(store, create_draft(store, to_form(recipe.model_dump() | {"dataset": dataset.id}))) as draft:
        proposals.adopt_example(draft)
    return use_dataset(request, store, draft, dataset)


@router.post("/{draft_id}/hub")
def choose_from_hub(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    with editing(store, draft) as draft:
        draft.hub, draft.refused = {name: posted.get(name, "").strip() for name in HUB_FIELDS}, {}
    if from_htmx(request):
        return Response(status_code=204)
    source, config, split = draft.hub.values()
    try:
        if not source:
            raise InputError("Give a Hub id such as owner/name, or the path of a file or a folder.")
        if address := hub_address(source, of_dataset=True):
            source, config, split = address.id, config or address.config or "", split or address.split or ""
        dataset = datasets.add_dataset(store, source, config or None, split or None)
    except InputError as error:
        refuse(store, draft, {"source": str(error)})
        return redirect(request, draft.address("source"))
    return use_dataset(request, store, draft, dataset, source)


def use_dataset(request: Request, store: Store, draft: Draft, dataset: Dataset, source: str = "") -> Response:
    sample = find_sample(source)
    with editing(store, draft) as draft:
        draft.enter({"dataset": dataset.id, "dataset_config": "", "dataset_split": ""})
        draft.sample = sample.address if sample else None
    return redirect(request, draft.address("data"))


def fitted(store: Store, draft: Draft) -> Draft:
    """With the proposals for its dataset. They wait until that is read, so a refused file changes nothing."""
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None or draft.mapped == dataset.id:
        return draft
    with editing(store, draft) as draft:
        if draft.values["dataset"] == dataset.id != draft.mapped:
            table = open_table(store, dataset)
            proposals.fit_to(draft, dataset.id, table, find_sample(draft.sample or ""))
            if proposals.shows_images(table, draft.values):
                _suggest_sight(draft)
    return draft


def _suggest_sight(draft: Draft) -> None:
    """In place of the model that every draft starts with."""
    device = training_device()
    if draft.values.get("model") == suggest_model(device).id and not draft.values.get("start_from"):
        draft.values["model"] = suggest_model_that_sees(device).id


@router.get("/{draft_id}/data")
def data_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    dataset = draft.dataset(store)
    if dataset and dataset.active:
        return render(request, "wizard/reading.html", draft=draft, dataset=dataset, step="data")
    if dataset is None or dataset.table is None:
        return redirect(request, draft.address("source"))
    table, draft = open_table(store, dataset), fitted(store, draft)
    return render(
        request,
        "wizard/data.html",
        draft=draft,
        dataset=dataset,
        rows=with_images(table, table.page(0, ROWS_SHOWN)),
        has_web_images=has_web_images(table),
        only_prompts=holds_only_prompts(table.page(0, SAMPLE_ROWS)),
        roles=roles_in(table, draft.values),
        unreadable=table.unreadable(0, ROWS_SHOWN),
        preview=preview_of(table, draft.values, EXAMPLES_SHOWN),
    )


@router.post("/{draft_id}/data")
def change_mapping(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    draft = save_values(store, fitted(store, draft), posted, MAPPING)
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None:
        return redirect(request, draft.address("data"))
    table = open_table(store, dataset)
    if from_htmx(request):
        return _mapping_feedback(request, draft, table)
    if preview_of(table, draft.values).error:
        return redirect(request, draft.address("data"))
    with editing(store, draft) as draft:
        draft.dropped = {}
    return redirect(request, draft.address("model"))


@router.post("/{draft_id}/data/role")
def change_role(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    position: Count,
    role: Annotated[Literal["", "system", "prompt", "answer"], Form()] = "",
) -> Response:
    """Of the column at that position, which writes the templates."""
    draft, dataset = fitted(store, draft), draft.dataset(store)
    if dataset is None or dataset.table is None or position >= len(dataset.table.columns):
        return redirect(request, draft.address("data"))
    table = open_table(store, dataset)
    with editing(store, draft) as draft:
        draft.enter(with_role(table, draft.values, dataset.table.columns[position], role))
    return _mapping_feedback(request, draft, table, rewritten=True)


def _mapping_feedback(
    request: Request, draft: Draft, table: TableFolder, rewritten: bool = False
) -> Response:
    return render(
        request,
        "wizard/_mapping_feedback.html",
        draft=draft,
        preview=preview_of(table, draft.values),
        columns=table.table.columns,
        roles=roles_in(table, draft.values),
        rewritten=rewritten,
    )


@router.post("/{draft_id}/data/guess")
def use_the_guess(request: Request, store: TheStore, draft: TheDraft) -> Response:
    """In place of a task and templates that do not fit this dataset."""
    if (dataset := draft.dataset(store)) and dataset.table:
        guess = proposals.guess(open_table(store, dataset))
        with editing(store, draft) as draft:
            draft.enter(guess)
            draft.proposed |= guess
    return redirect(request, draft.address("data"))


@router.post("/{draft_id}/data/fetch-images")
def fetch_images(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    fetching = images.fetch_images(store, draft.values.get("dataset", ""), "allow_private" in posted)
    return use_dataset(request, store, draft, fetching)


@router.post("/{draft_id}/data/rewarded")
def learn_from_rewards(request: Request, store: TheStore, draft: TheDraft) -> Response:
    return _propose_task(request, store, draft, REWARDED_TASK)


@router.post("/{draft_id}/data/feedback")
def learn_from_feedback(request: Request, store: TheStore, draft: TheDraft) -> Response:
    """From a table's thumbs-down rows too, instead of skipping them."""
    return _propose_task(request, store, draft, FEEDBACK_TASK)


def _propose_task(request: Request, store: Store, draft: Draft, task: str) -> Response:
    """As a proposal, so that other data does not inherit it."""
    with editing(store, fitted(store, draft)) as draft:
        draft.enter({"task": task})
        draft.proposed["task"] = task
    return redirect(request, draft.address("data"))


@router.post("/{draft_id}/data/restore")
def restore_dropped(request: Request, store: TheStore, draft: TheDraft) -> Response:
    """Once asked for, they count as typed."""
    with editing(store, draft) as draft:
        draft.enter(draft.dropped)
        draft.dropped = {}
    return redirect(request, draft.address("data"))
