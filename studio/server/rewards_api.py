"""The JSON API for rewards: the built-in ones, trials, and what a run wrote and scored in each step."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict, Field

from ..completions import StepCompletions
from ..jobs import trials
from ..jobs.trials import TrialView
from ..recipe import parse_recipe
from ..rewards.catalog import BUILT_INS, BuiltIn
from ..rewards.sandbox import sandbox_problem
from .dependencies import TheStore
from .parameters import LARGEST, Count, EventId, RecipeValues
from .streams import STREAM, feed_of, stream

router = APIRouter()


class RewardList(BaseModel):
    built_in: dict[str, BuiltIn]
    # Why the rewards that run a model's code cannot be used on this machine.
    sandbox_problem: str | None


@router.get("/rewards")
def list_rewards() -> RewardList:
    return RewardList(built_in=BUILT_INS, sandbox_problem=sandbox_problem())


class TrialRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    recipe: RecipeValues
    texts: list[str] = Field([], description="Without any, the recipe's model writes them.")
    position: int = Field(0, ge=0, le=LARGEST, description="Which usable row they answer, from 0.")


@router.post("/trials")
async def start_trial(request: Request, store: TheStore, body: TrialRequest, wait: bool = True) -> TrialView:
    recipe = parse_recipe(body.recipe)
    trial = await run_in_threadpool(trials.start_trial, store, recipe, body.texts, body.position)
    return TrialView.of(await feed_of(request).finished(trial) if wait else trial)


@router.get("/trials/{id}")
def get_trial(store: TheStore, id: str) -> TrialView:
    return TrialView.of(trials.get_trial(store, id))


@router.get("/trials/{id}/events", response_class=Response, responses=STREAM)
def trial_events(
    request: Request, store: TheStore, id: str, last: EventId = None, after: Count = 0
) -> Response:
    return stream(request, trials.get_trial(store, id), after if last is None else last)


@router.post("/trials/{id}/stop")
def stop_trial(store: TheStore, id: str) -> TrialView:
    return TrialView.of(trials.stop_trial(store, id))


@router.get("/runs/{id}/completions")
def get_completions(
    store: TheStore, id: str, step: Annotated[int | None, Query(description="The newest by default.")] = None
) -> StepCompletions:
    return trials.completions_of(store, id, step)
