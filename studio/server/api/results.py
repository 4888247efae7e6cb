"""The JSON API for results: answers, suspect rows, evaluations, rewards, comparisons and sweeps."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field

from ...data.downloading import MEDIA_TYPES
from ...grading.catalog import BUILT_INS, BuiltIn
from ...grading.sandbox import sandbox_problem
from ...protocol.rewards import StepCompletions
from ...recipe import Recipe, parse_recipe
from ...recipe.schema import Name
from ...service import comparing, evaluations, outside, pairs, records, runs, sweeps
from ...service.answers import (
    EVERY_ANSWER,
    AnswerFilter,
    AnswerFormat,
    AnswerPage,
    AnswerSet,
    open_answers,
    written_as,
)
from ...service.pairs import PairedPage
from ...service.suspects import RunSuspects, suspects_of
from ...service.views import ComparisonView, EvaluationView, SweepSummary, SweepView, TrialView
from ...store.tables import Evaluation, Trial
from ..dependencies import LARGEST, Count, EventId, RecipeValues, StartKey, Step, TheStore, described_as
from ..streams import STREAM, feed_of, stream

router = APIRouter()

RunNames = Annotated[list[str], Query(description="A run's id or name. May be repeated.")]
CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
ANSWER_FILES: dict[int | str, dict[str, Any]] = {
    200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}
}
Wanted = Annotated[AnswerFilter, Depends()]
Limit = Annotated[int, Query(ge=1, le=1000)]
Side = Annotated[str, Query(description="A run's id or name, or a scoring's id.")]
RankBy = Annotated[
    str | None, Query(description="The key of a score. By default the held-out loss or reward.")
]


class SweptRecipe(Recipe):
    """A recipe, and for each setting to vary a list of its values."""

    sweep: dict[str, list[Any]]


SweepBody = Annotated[dict[str, Any], described_as(SweptRecipe), Body()]


@router.get("/runs/{id}/samples")
def get_samples(store: TheStore, id: str) -> list[dict[str, Any]]:
    return evaluations.samples_of(store, id)


@router.get("/runs/{id}/answers")
@router.get("/scorings/{id}/answers")
def get_answers(
    store: TheStore, id: str, offset: Count = 0, limit: Limit = 50, wanted: Wanted = EVERY_ANSWER
) -> AnswerPage:
    return evaluations.answers_of(store, id, offset, limit, wanted)


@router.get("/runs/{id}/answers.{format}", response_class=Response, responses=ANSWER_FILES)
@router.get("/scorings/{id}/answers.{format}", response_class=Response, responses=ANSWER_FILES)
def download_answers(store: TheStore, id: str, format: AnswerFormat, wanted: Wanted) -> Response:
    found = open_answers(store, id)
    return _as_file(found, format, wanted, found.job.id)


@router.get("/runs/{id}/suspects")
def get_suspects(store: TheStore, id: str) -> RunSuspects:
    return suspects_of(store, id)


@router.get("/comparison/answers")
def compare_answers(
    store: TheStore, left: Side, right: Side, wanted: Wanted, offset: Count = 0, limit: Limit = 50
) -> PairedPage:
    return PairedPage.of(pairs.pair_runs(store, left, right), wanted, offset, limit)


@router.get("/comparison/answers.{format}", response_class=Response, responses=ANSWER_FILES)
def download_paired_answers(
    store: TheStore, left: Side, right: Side, format: AnswerFormat, wanted: Wanted
) -> Response:
    found = pairs.pair_runs(store, left, right)
    return _as_file(found, format, wanted, f"{found.left.job.id}-{found.right.job.id}")


def _as_file(found: AnswerSet, format: AnswerFormat, wanted: AnswerFilter, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="answers-{name}.{format}"'}
    return StreamingResponse(written_as(format, found, wanted), 200, headers, MEDIA_TYPES[format])


class OutsideRequest(BaseModel, extra="forbid"):
    url: str = Field(description="An OpenAI-compatible address. The prompts are sent to it.")
    model: str
    prompt: str = Field("", description="Put before the rows' own system prompt.")
    answers: Annotated[int, Field(ge=1, le=LARGEST)] | None = None


@router.post("/runs/{id}/outside")
@router.post("/scorings/{id}/outside")
async def compare_with_outside_model(
    request: Request, store: TheStore, id: str, body: OutsideRequest, wait: bool = True
) -> EvaluationView:
    plan = await run_in_threadpool(outside.plan_outside, store, id, **body.model_dump())
    job = await run_in_threadpool(outside.start_outside, store, plan)
    return EvaluationView.of(await feed_of(request).finished(job) if wait else job)


class EvaluationRequest(BaseModel, extra="forbid"):
    dataset: Name
    answers: Annotated[int, Field(ge=0, le=LARGEST)] | None = None
    checkpoint: Step | None = None
    config: Name | None = None
    split: Name | None = None


@router.post("/runs/{id}/scorings")
async def start_scoring(
    request: Request, store: TheStore, id: str, body: EvaluationRequest, wait: bool = True
) -> EvaluationView:
    choices = body.model_dump(exclude={"dataset"})
    job = await run_in_threadpool(evaluations.start_evaluation, store, id, body.dataset, **choices)
    return EvaluationView.of(await feed_of(request).finished(job) if wait else job)


@router.get("/runs/{id}/scorings")
def list_scorings(store: TheStore, id: str) -> list[EvaluationView]:
    return [EvaluationView.of(job) for job in runs.jobs_of(store, Evaluation, id)]


@router.get("/scorings/{id}")
def get_scoring(store: TheStore, id: str) -> EvaluationView:
    return EvaluationView.of(records.get(store, Evaluation, id))


@router.post("/scorings/{id}/stop")
def stop_scoring(store: TheStore, id: str) -> EvaluationView:
    return EvaluationView.of(records.stop(store, Evaluation, id))


@router.delete("/scorings/{id}", status_code=204)
def delete_scoring(store: TheStore, id: str) -> None:
    evaluations.delete_evaluation(store, id)


@router.get("/comparison")
def compare(store: TheStore, run: RunNames) -> ComparisonView:
    comparison = comparing.compare(store, run)
    paired, why_not = pairs.pair_if_two(store, comparison.runs)
    return ComparisonView.of(comparison, paired.verdict if paired else None, why_not)


@router.get("/metrics.csv", response_class=Response, responses=CSV)
def metrics_of_runs(store: TheStore, run: RunNames) -> Response:
    runs = comparing.find_runs(store, run)
    name = f"metrics-{runs[0].id}.csv" if len(runs) == 1 else "metrics.csv"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(comparing.metrics_csv(store, runs), media_type="text/csv", headers=headers)


@router.get("/runs/{id}/metrics.csv", response_class=Response, responses=CSV)
def metrics_of_run(store: TheStore, id: str) -> Response:
    return metrics_of_runs(store, [id])


@router.post("/sweeps")
def start_sweep(store: TheStore, recipe: SweepBody, key: StartKey = None) -> SweepView:
    grid = recipe.pop(sweeps.GRID, None)
    return get_sweep(store, sweeps.start_sweep(store, parse_recipe(recipe), grid, key).id)


@router.get("/sweeps")
def list_sweeps(store: TheStore) -> list[SweepSummary]:
    return [SweepSummary(**sweep.model_dump()) for sweep in sweeps.list_sweeps(store)]


@router.get("/sweeps/{id}")
def get_sweep(store: TheStore, id: str, by: RankBy = None) -> SweepView:
    return SweepView.of(sweeps.ranking(store, id, by))


@router.post("/sweeps/{id}/stop")
def stop_sweep(store: TheStore, id: str) -> SweepView:
    sweeps.stop_sweep(store, id)
    return get_sweep(store, id)


class RewardList(BaseModel):
    built_in: dict[str, BuiltIn]
    # Why the rewards that run a model's code cannot be used on this machine.
    sandbox_problem: str | None


@router.get("/rewards")
def list_rewards() -> RewardList:
    return RewardList(built_in=BUILT_INS, sandbox_problem=sandbox_problem())


class TrialRequest(BaseModel, extra="forbid"):
    recipe: RecipeValues
    texts: list[str] = Field([], description="Without any, the recipe's model writes them.")
    position: int = Field(0, ge=0, le=LARGEST, description="Which usable row they answer, from 0.")


@router.post("/trials")
async def start_trial(request: Request, store: TheStore, body: TrialRequest, wait: bool = True) -> TrialView:
    recipe = parse_recipe(body.recipe)
    trial = await run_in_threadpool(evaluations.start_trial, store, recipe, body.texts, body.position)
    return TrialView.of(await feed_of(request).finished(trial) if wait else trial)


@router.get("/trials/{id}")
def get_trial(store: TheStore, id: str) -> TrialView:
    return TrialView.of(records.get(store, Trial, id))


@router.get("/trials/{id}/events", response_class=Response, responses=STREAM)
def trial_events(
    request: Request, store: TheStore, id: str, last: EventId = None, after: Count = 0
) -> Response:
    return stream(request, records.get(store, Trial, id), after if last is None else last)


@router.post("/trials/{id}/stop")
def stop_trial(store: TheStore, id: str) -> TrialView:
    return TrialView.of(records.stop(store, Trial, id))


@router.get("/runs/{id}/completions")
def get_completions(
    store: TheStore, id: str, step: Annotated[int | None, Query(description="The newest by default.")] = None
) -> StepCompletions:
    return evaluations.completions_of(store, id, step)
