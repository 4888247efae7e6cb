"""The ways into the wizard, and its Model and Settings steps.

Each step's form is posted twice over: by htmx as it is typed, to keep it, and by the browser to go on.
The browser's post is always answered with a redirect.
"""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response
from yaml import YAMLError

from ...data.samples import find_sample
from ...errors import InputError
from ...hardware.detect import gpus
from ...models import catalog
from ...models.hub_address import hub_address
from ...planning.cards import CARDS
from ...recipe import parse_recipe
from ...recipe.chat_templates import PLAIN, known_templates
from ...recipe.yaml_files import MAX_RECIPE_BYTES, read_yaml
from ...service import credentials, datasets
from ...store.database import Store
from ...tasks import TASKS
from ..dependencies import TheStore
from . import recipe_form
from .data_step import fitted
from .drafts import Draft, TheDraft, create_draft, refuse, save_values
from .model_search import model_list, needs_sight
from .rendering import Posted, from_htmx, redirect, render
from .review_checks import mistakes_in
from .wording import told_apart

router = APIRouter(prefix="/new")
# By its field: the step that asks for each secret, and what keeps it.
SECRETS = {
    "hub_token": ("model", credentials.save_hub_token),
    "wandb_key": ("settings", credentials.save_wandb_key),
}


@router.get("")
def begin(request: Request, store: TheStore, dataset: str = "") -> Response:
    return redirect(request, create_draft(store, {"dataset": dataset}).address("data"))


@router.post("/sample")
def begin_with_sample(request: Request, store: TheStore, posted: Posted) -> Response:
    sample = datasets.add_dataset(store, posted.get("source", ""))
    known = find_sample(posted.get("source", ""))
    model = catalog.SMALLEST_THAT_SEES if known and known.has_images else catalog.SMALLEST
    draft = create_draft(store, {"dataset": sample.id, "model": model.id})
    return redirect(request, draft.address("review"))


@router.get("/{draft_id}/model")
def model_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    chosen = draft.values.get("model", "")
    listing = model_list(store, chosen, for_images=needs_sight(store, draft))
    # One that is not in the list stands in the search box, where it was typed.
    is_typed = listing["kept"] is not None or not chosen
    listing["kept"] = None
    return render(
        request,
        "wizard/model.html",
        draft=draft,
        problems=mistakes_in(store, draft) | draft.refused,
        checked=chosen,
        is_typed=is_typed,
        has_token=bool(store.home.hub_token()),
        **listing,
    )


@router.post("/{draft_id}/model")
def choose_model(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    model = (posted.get("model") or posted.get("other_model", "")).strip()
    entered, problems = posted | {"model": model}, {}
    try:
        if address := hub_address(model, of_dataset=False):
            entered |= {"model": address.id, "revision": posted.get("revision") or address.revision or ""}
    except InputError as error:
        problems["model"] = str(error)
    draft = save_values(store, draft, entered, recipe_form.MODEL_STEP)
    if from_htmx(request):
        return Response(status_code=204)
    problems |= _keep_secret(store, posted, "hub_token")
    if problems or mistakes_in(store, draft).keys() & set(recipe_form.MODEL_STEP):
        refuse(store, draft, problems)
        return redirect(request, draft.address("model"))
    return redirect(request, draft.address(draft.steps[draft.steps.index("model") + 1]))


@router.post("/{draft_id}/model/afresh")
def start_afresh(request: Request, store: TheStore, draft: TheDraft) -> Response:
    """From the base model, in place of an earlier run's result."""
    return redirect(request, save_values(store, draft, {"start_from": ""}, ("start_from",)).address("model"))


def _keep_secret(store: Store, posted: dict[str, str], field: str) -> dict[str, str]:
    """The problem with it, if any. A blank field leaves the saved one alone."""
    try:
        if secret := posted.get(field, "").strip():
            SECRETS[field][1](store, secret)
    except InputError as error:
        return {field: str(error)}
    return {}


@router.post("/{draft_id}/forget/{field}")
def forget_secret(
    request: Request, store: TheStore, draft: TheDraft, field: Literal["hub_token", "wandb_key"]
) -> Response:
    step, save = SECRETS[field]
    save(store, "")
    return redirect(request, draft.address(step))


@router.get("/{draft_id}/settings")
def settings_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    if draft.dataset(store) is None:
        return redirect(request, draft.address("data"))
    draft = fitted(store, draft)
    problems, evaluated_on = mistakes_in(store, draft), draft.values.get("eval_dataset", "")
    advanced, for_task = recipe_form.advanced_groups(draft.values), recipe_form.task_fields(draft.values)
    in_advanced = [name for group in advanced.values() for name in group]
    shown = (*recipe_form.UP_FRONT, *for_task, *recipe_form.WHERE, *recipe_form.CLUSTER_FIELDS, *in_advanced)
    return render(
        request,
        "wizard/_settings_feedback.html" if from_htmx(request) else "wizard/settings.html",
        draft=draft,
        problems=problems,
        yaml=None if problems else recipe_form.to_recipe(draft.values).to_yaml(),
        up_front=recipe_form.UP_FRONT,
        names=shown,
        for_task=for_task,
        task_legend=next((t.settings_title for t in TASKS.values() if {*for_task} <= {*t.settings}), ""),
        where=recipe_form.WHERE,
        for_cluster=recipe_form.cluster_fields(),
        cards={key: card.device.name for key, card in CARDS.items()} | {"cpu": "No GPU"},
        gpus=len(gpus()),
        uses_advanced=any(draft.values.get(name) or name in problems for name in in_advanced),
        has_wandb_key=bool(store.home.wandb_key()),
        key_problem=draft.refused.get("wandb_key"),
        advanced=advanced,
        datasets=told_apart(datasets.list_datasets(store)),
        other_eval_dataset="" if datasets.LOOKS_LIKE_ID.fullmatch(evaluated_on) else evaluated_on,
        chat_templates=(PLAIN, *known_templates()),
    )


@router.post("/{draft_id}/settings")
def change_settings(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    draft = save_values(store, draft, posted | _other_eval_dataset(posted), recipe_form.SETTINGS_STEP)
    if from_htmx(request):
        return settings_step(request, store, draft)
    if problems := _keep_secret(store, posted, "wandb_key"):
        refuse(store, draft, problems)
        return redirect(request, draft.address("settings"))
    # Review sends a recipe with a mistake back to the step that has it.
    return redirect(request, draft.address("review"))


@router.post("/{draft_id}/recipe")
def paste_recipe(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    """In a draft of its own, so that Back finds what was entered before."""
    try:
        values = _pasted(store, draft, posted.get("pasted", ""))
    except InputError as error:
        return render(request, "wizard/_paste_problem.html", text=str(error))
    return redirect(request, create_draft(store, values).address("settings"))


def _pasted(store: Store, draft: Draft, text: str) -> dict[str, str]:
    """A recipe that names no model or no data takes the draft's, with the settings that go with each."""
    try:
        settings = read_yaml(text) if len(text) <= MAX_RECIPE_BYTES else None
    except (YAMLError, RecursionError) as error:
        raise InputError(f"That is not valid YAML: {error}") from None
    if not isinstance(settings, dict) or not settings:
        raise InputError("Paste up to 1 MB of settings, one on each line, as in `lora_rank: 32`.")
    kept = {
        name: draft.values[name]
        for key, names in (
            ("model", recipe_form.MODEL_STEP),
            ("dataset", (*recipe_form.DATA_STEP, *recipe_form.SCORING)),
        )
        if key not in settings
        for name in names
        if name not in settings and draft.values.get(name)
    }
    recipe = parse_recipe({name: kept[name] for name in ("model", "dataset") if name in kept} | settings)
    dataset = datasets.add_dataset(store, recipe.dataset, recipe.dataset_config, recipe.dataset_split)
    pasted = recipe_form.to_form(recipe.model_dump() | {"dataset": dataset.id})
    # Rewards in the recipe have implied its task.
    return pasted | kept | ({"task": recipe.task} if recipe.task else {})


def _other_eval_dataset(posted: dict[str, str]) -> dict[str, str]:
    """One that is typed as a Hub id, an address or a path, and not chosen from the list."""
    if posted.get("eval_dataset") != "other":
        return {}
    typed = posted.get("other_eval_dataset", "").strip()
    # A wrong address is kept as typed, and explained at its field.
    with suppress(InputError):
        if address := hub_address(typed, of_dataset=True):
            return {
                "eval_dataset": address.id,
                "eval_dataset_config": posted.get("eval_dataset_config") or address.config or "",
                "eval_dataset_split": posted.get("eval_dataset_split") or address.split or "",
            }
    return {"eval_dataset": typed}
