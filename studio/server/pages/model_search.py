"""The one search box of the wizard's Model step. What this machine knows never waits for the Hub."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response

from ...errors import InputError, TuneloftError
from ...hardware.detect import training_device
from ...hardware.device import Device
from ...models import search
from ...models.catalog import suggest_model, suggest_model_that_sees
from ...models.hub_address import hub_address
from ...models.search import ModelChoice
from ...service import runs
from ...store.database import Store
from ..dependencies import TheStore
from .datasets import open_table
from .drafts import Draft, TheDraft
from .proposals import shows_images
from .rendering import render

router = APIRouter(prefix="/new")

Typed = Annotated[str, Query(max_length=4096)]
RUNS_LOOKED_AT = 100
SHORTEST_HUB_SEARCH, LONGEST_HUB_SEARCH = 2, 200


def fit_of(model: ModelChoice, device: Device) -> tuple[str, str] | None:
    """In words, with the style of its badge."""
    if not model.parameters:
        return None
    if search.roughly_fits(model.parameters, "lora", device):
        slow = device.kind == "cpu" and model.parameters > search.QUICK_ON_A_CPU
        return ("Slow on a CPU", "warning") if slow else ("Fits", "accent")
    if device.kind != "cpu" and search.roughly_fits(model.parameters, "qlora", device):
        return "Fits in 4 bits", "accent"
    return "Too large", "warning"


def needs_sight(store: Store, draft: Draft) -> bool:
    dataset = draft.dataset(store)
    if not (dataset and dataset.table and dataset.table.images):
        return False
    return shows_images(open_table(store, dataset), draft.values)


def lack_of_sight(store: Store, draft: Draft) -> str | None:
    """Of a model that this machine knows. Planning finds out about any other."""
    chosen = draft.values.get("model", "")
    if not needs_sight(store, draft):
        return None
    known = search.known_models([chosen] if search.is_path(chosen) else [])
    if (model := next((one for one in known if one.id == chosen), None)) is None or model.takes_images:
        return None
    other = suggest_model_that_sees(training_device())
    return f"The data has images, and {model.name} cannot see. Choose one that can, such as {other.name}."


def model_list(store: Store, chosen: str, typed: str = "", for_images: bool = False) -> dict[str, Any]:
    """What `wizard/_models.html` needs. The chosen model stays in the list, whatever is searched for."""
    device, words = training_device(), _words(typed)
    folders = {run.model for run in runs.list_runs(store, RUNS_LOOKED_AT) if search.is_path(run.model)}
    known = search.known_models(sorted(folders))
    found = search.in_folders(words) if search.is_path(words) else search.matching(known, words)
    found = [one for one in found if one.takes_images or words or not for_images]
    kept = next((one for one in known if one.id == chosen), ModelChoice(chosen, chosen.rpartition("/")[2]))
    asks_hub = SHORTEST_HUB_SEARCH <= len(words) <= LONGEST_HUB_SEARCH and not search.is_path(words)
    return {
        "models": found,
        "kept": kept if chosen and all(one.id != chosen for one in found) else None,
        "words": words,
        "asks_hub": asks_hub,
        "device": device,
        "fit_of": fit_of,
        "suggested": (suggest_model_that_sees if for_images else suggest_model)(device),
    }


def _words(typed: str) -> str:
    try:
        address = hub_address(typed, of_dataset=False)
    except InputError:
        # Continue explains it.
        address = None
    return address.id if address else typed.strip()


@router.get("/{draft_id}/models")
def search_here(
    request: Request, store: TheStore, draft: TheDraft, model: Typed = "", other_model: Typed = ""
) -> Response:
    listing = model_list(store, model, other_model, needs_sight(store, draft))
    return render(request, "wizard/_models.html", draft=draft, **listing)


@router.get("/{draft_id}/models/hub")
def search_the_hub(
    request: Request, store: TheStore, draft: TheDraft, model: Typed = "", words: Typed = ""
) -> Response:
    here = model_list(store, model, words)
    shown = {model, *(one.id for one in here["models"])}
    try:
        found = search.on_the_hub(here["words"], store.home.hub_token()) if here["asks_hub"] else []
        trouble = None
    except TuneloftError as error:
        found, trouble = [], str(error)
    here["models"] = [one for one in found if one.id not in shown]
    return render(request, "wizard/_hub_models.html", trouble=trouble, **here)
