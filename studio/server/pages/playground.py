"""The playground's page. Its script talks to /api/chat."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...jobs import chat
from ..dependencies import TheStore
from .rendering import render

router = APIRouter()


@router.get("/playground")
def playground(request: Request, store: TheStore, left: str = "", right: str = "") -> Response:
    """A model that is not on offer gives way to the newest run, beside its base."""
    models = chat.chat_models(store)
    offered = [model.id + suffix for model in models for suffix in ("", chat.BASE)]
    if offered and right not in offered:
        right = offered[0]
    if left not in (*offered, "none"):
        left = right.removesuffix(chat.BASE) + chat.BASE
    return render(
        request,
        "playground.html",
        models=models,
        chosen={"left": left, "right": right},
        base_suffix=chat.BASE,
        state=chat.playground_state(store),
        chat_key=store.home.chat_key(),
    )
