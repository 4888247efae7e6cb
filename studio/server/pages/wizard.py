"""The ways into the wizard, and its Model and Settings steps.

Each step's form is posted twice over: by htmx as it is typed, to keep it, and by the browser to go on.
"""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ... import catalog
from ...errors import InputError
from ...hardware.detect import gpus, training_device
from ...jobs import credentials, datasets
from ...planning.cards import CARDS
from ...store.database import Store
from ..dependencies import TheStore
from . import recipe_form
from .drafts import Draft, TheDraft, create_draft, save_values
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new")


@router.get("")
def begin(request: Request, store: TheStore, dataset: str = "") -> Response:
    return redirect(request, create_draft(store, {"dataset": dataset}).address("data"))


@router.post("/sample")
def begin_with_sample(request: Request, store: TheStore, posted: Posted) -> Response:
    sample = datasets.add_dataset(store, posted.get("source", ""))
    draft = create_draft(store, {"dataset": sample.id, "model": catalog.SMALLEST.id})
    return redirect(request, draft.address("review"))


@router.get("/{draft_id}/model")
def model_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    return _show_models(request, store, draft, {})


@router.post("/{draft_id}/model")
def choose_model(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    model = posted.get("model") or posted.get("other_model", "")
    draft = save_values(store, draft, posted | {"model": model.strip()}, recipe_form.MODEL_STEP)
    if from_htmx(request):
        return Response(status_code=204)
    problems = {}
    if token := posted.get("hub_token"):
        try:
            credentials.save_hub_token(store, token)
        except InputError as error:
            problems["hub_token"] = str(error)
    if problems or recipe_form.problems_in(draft.values).keys() & set(recipe_form.MODEL_STEP):
        return _show_models(request, store, draft, problems)
    return redirect(request, draft.address(draft.steps[draft.steps.index("model") + 1]))


def _show_models(request: Request, store: Store, draft: Draft, problems: dict[str, str]) -> Response:
    device = training_device()
    return render(
        request,
        "wizard/model.html",
        draft=draft,
        problems=recipe_form.problems_in(draft.values) | problems,
        models=catalog.MODELS,
        suggested=catalog.suggest_model(device),
        device=device,
        has_token=credentials.has_hub_token(store),
    )


@router.get("/{draft_id}/settings")
def settings_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    if draft.dataset(store) is None:
        return redirect(request, draft.address("data"))
    return _show_settings(request, store, draft, None)


def _show_settings(request: Request, store: Store, draft: Draft, key_problem: str | None) -> Response:
    problems = recipe_form.problems_in(draft.values)
    advanced, for_task = recipe_form.advanced_groups(), recipe_form.task_fields(draft.values)
    absent = set(recipe_form.FOR_TASK["grpo"]) - set(for_task)
    return render(
        request,
        "wizard/_settings_feedback.html" if from_htmx(request) else "wizard/settings.html",
        draft=draft,
        problems=problems,
        yaml=None if problems else recipe_form.to_recipe(draft.values).to_yaml(),
        up_front=recipe_form.UP_FRONT,
        names=[name for name in recipe_form.SETTINGS_STEP if name not in absent],
        for_task=for_task,
        where=recipe_form.WHERE,
        for_cluster=recipe_form.cluster_fields(),
        cards={key: card.device.name for key, card in CARDS.items()} | {"cpu": "No GPU"},
        gpus=len(gpus()),
        uses_advanced=any(draft.values.get(name) for group in advanced.values() for name in group),
        has_wandb_key=credentials.has_wandb_key(store),
        key_problem=key_problem,
        advanced=advanced,
        datasets={dataset.id: dataset.name for dataset in datasets.list_datasets(store)},
    )


@router.post("/{draft_id}/settings")
def change_settings(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    draft = save_values(store, draft, posted, recipe_form.SETTINGS_STEP)
    if from_htmx(request):
        return settings_step(request, store, draft)
    if key := posted.get("wandb_key", "").strip():
        try:
            credentials.save_wandb_key(store, key)
        except InputError as error:
            return _show_settings(request, store, draft, str(error))
    # Review sends a recipe with a mistake back to the step that has it.
    return redirect(request, draft.address("review"))
