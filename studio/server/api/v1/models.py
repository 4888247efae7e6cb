"""/v1/models."""

from collections import Counter
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ....service import playground
from ...dependencies import TheStore

router = APIRouter()


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tuneloft"


@router.get("/models")
def list_models(store: TheStore) -> dict[str, Any]:
    """Each result by its run's id, and by its name too where that means one run. Checkpoints by either."""
    runs, models = playground.chat_models(store, unfinished_too=True), []
    counts = Counter(run.name for run in runs)
    for run in runs:
        names = [run.name, run.id] if counts[run.name] == 1 else [run.id]
        ids = names * run.is_finished + [f"{names[0]}@{step}" for step in run.checkpoints]
        models += [OpenAIModel(id=id, created=int(run.created_at.timestamp())) for id in ids]
    return {"object": "list", "data": models}


@router.get("/models/{model:path}")
def get_model(store: TheStore, model: str) -> OpenAIModel:
    run, _ = playground.find_model(store, model)
    return OpenAIModel(id=model, created=int(run.created_at.timestamp()))
