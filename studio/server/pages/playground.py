"""The playground's page. Its script talks to /api/chat."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...service.playground import BASE, chat_models, playground_state
from ..dependencies import TheStore
from .rendering import render

router = APIRouter()


@router.get("/playground")
def playground(request: Request, store: TheStore, left: str = "", right: str = "") -> Response:
    """With no model named, the newest run stands beside its base. None stands in for one that is gone."""
    models = chat_models(store)
    offered = [model.id + suffix for model in models for suffix in ("", BASE)]
    missing = {name.removesuffix(BASE) for name in (left, right) if name not in (*offered, "", "none")}
    if missing:
        left, right = "none", next((name for name in (right, left) if name in offered), "")
    elif offered:
        right = right if right in offered else offered[0]
        left = left or right.removesuffix(BASE) + BASE
    return render(
        request,
        "playground.html",
        models=models if right else [],
        missing=sorted(missing),
        chosen={"left": left, "right": right},
        base_suffix=BASE,
        state=playground_state(store),
        chat_key=store.home.chat_key(),
    )
