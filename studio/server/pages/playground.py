"""The playground's page. Its script talks to /api/chat."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...models.catalog import SMALLEST
from ...service.playground import BASE, UNTRAINED, PlaygroundModel, chat_models, playground_state
from ..dependencies import TheStore
from .rendering import render

router = APIRouter()


@router.get("/playground")
def playground(request: Request, store: TheStore, left: str = "", right: str = "") -> Response:
    """With no model named, the newest run stands beside its base. None stands in for one that is gone."""
    models = chat_models(store, unfinished_too=True)
    run_of = {name: model for model in models for name in _names_of(model)}
    usable = [name for name in (right, left) if name in run_of or name.startswith(UNTRAINED)]
    missing = {name.removesuffix(BASE) for name in (left, right) if name not in (*usable, "", "none")}
    if missing:
        left, right = "none", next(iter(usable), "")
    else:
        right = right if right in usable else next(iter(run_of), UNTRAINED + SMALLEST.id)
        left = left or (run_of[right].id + BASE if right in run_of else "none")
    return render(
        request,
        "playground.html",
        models=models,
        missing=sorted(missing),
        chosen={"left": left, "right": right},
        suggested=list(dict.fromkeys([SMALLEST.id, *(model.base for model in models)])),
        base_suffix=BASE,
        untrained=UNTRAINED,
        state=playground_state(store),
        chat_key=store.home.chat_key(),
    )


def _names_of(model: PlaygroundModel) -> list[str]:
    steps = [f"{model.id}@{step}" for step in reversed(model.checkpoints)]
    return [model.id] * model.is_finished + steps + [model.id + BASE]
