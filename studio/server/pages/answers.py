"""What lists of answers share, and a run against another run or an outside model."""

from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Request
from fastapi.responses import Response

from ...errors import InputError
from ...service import comparing, credentials, datasets, editing, evaluations, outside, pairs, runs, scores
from ...service.answers import AnswerFilter, AnswerSet, count_answers, open_answers
from ...store.database import Store
from ...store.tables import Run, Status
from ..dependencies import Count, TheStore
from .differences import marked
from .rendering import PAGE_SIZE, Posted, redirect, render

router = APIRouter()

Wanted = Annotated[AnswerFilter, Depends()]
RUNS_OFFERED = 500


@dataclass(frozen=True)
class AnswerLinks:
    """The addresses of one list of answers, without the root."""

    page: str
    # Without the file's ending.
    download: str
    # What every one of them carries, such as the two sides of a pair.
    fixed: dict[str, str]

    def to(self, query: dict[str, Any]) -> str:
        return self._with(self.page, query)

    def file(self, format: str, query: dict[str, Any]) -> str:
        return self._with(f"{self.download}.{format}", query)

    def _with(self, path: str, query: dict[str, Any]) -> str:
        given = {name: value for name, value in (self.fixed | query).items() if value}
        return f"{path}?{urlencode(given)}" if given else path


def listing(
    store: Store, found: AnswerSet, links: AnswerLinks, wanted: AnswerFilter, offset: int
) -> dict[str, Any]:
    """The context of `verdicts/_answers.html`."""
    return {
        "found": found,
        "links": links,
        "wanted": wanted,
        "offset": offset,
        "shown": found.wrong_first().page(wanted, offset, PAGE_SIZE + 1),
        "counts": count_answers(found.rows, wanted),
        "marked": marked,
        "unsaved": editing.unsaved_of(store, found.dataset_id),
        "back": links.to(wanted.query | {"offset": offset}),
    }


@router.get("/compare/answers")
def show_pair(
    request: Request, store: TheStore, left: str, right: str, wanted: Wanted, offset: Count = 0
) -> Response:
    found = pairs.pair_runs(store, left, right)
    links = AnswerLinks("/compare/answers", "/api/comparison/answers", _sides(found))
    return render(request, "comparing/pair.html", **listing(store, found, links, wanted, offset))


def _sides(found: pairs.PairedAnswers) -> dict[str, str]:
    return {"left": found.left.job.id, "right": found.right.job.id}


def scoring_of_all(store: Store, compared: list[Run]) -> dict[str, Any]:
    """The context of the form that scores several runs at once."""
    return {
        "datasets": [one for one in datasets.list_datasets(store) if one.status == Status.finished],
        "unfinished": scores.unfinished_scorings(store, compared),
    }


def beside_the_curves(store: Store, compared: list[Run]) -> dict[str, Any]:
    paired, why_not = pairs.pair_if_two(store, compared)
    return {"paired": paired, "not_paired": why_not, **scoring_of_all(store, compared)}


@router.post("/compare/score")
def score_all(
    request: Request,
    store: TheStore,
    run: Annotated[list[str], Form()],
    dataset: Annotated[str, Form()] = "",
    sweep: Annotated[bool, Form()] = False,
) -> Response:
    if not dataset:
        raise InputError("Choose a dataset to score the runs on.")
    compared = comparing.find_runs(store, run)
    evaluations.score_all(store, compared, dataset)
    if sweep and compared[0].sweep_id:
        return redirect(request, f"/sweeps/{compared[0].sweep_id}")
    return redirect(request, f"/compare?{urlencode([('run', one.id) for one in compared])}#scores")


@router.get("/runs/{id}/against")
@router.get("/scorings/{id}/against")
def choose_rival(request: Request, store: TheStore, id: str) -> Response:
    return _show_rivals(request, store, id, {})


def _show_rivals(
    request: Request,
    store: Store,
    id: str,
    values: dict[str, str],
    plan: outside.OutsidePlan | None = None,
    problem: str | None = None,
) -> Response:
    found = open_answers(store, id)
    listed = runs.list_runs(store, RUNS_OFFERED)
    return render(
        request,
        "verdicts/against.html",
        run=found.run,
        found=found,
        others=[one for one in listed if one.status == Status.finished and one.id != found.run.id],
        values=values,
        plan=plan,
        has_key=bool(plan and credentials.has_endpoint_key(store, plan.endpoint.url)),
        problem=problem,
    )


@router.post("/runs/{id}/against")
@router.post("/scorings/{id}/against")
def ask_outside_model(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    """Nothing is sent until the page has named the host, and the form comes back with that address agreed."""
    plan, key = None, posted.pop("key", "")
    try:
        url, model, prompt = (posted.get(name, "") for name in ("url", "model", "prompt"))
        rows = whole_number(posted.get("answers", ""), "the rows to ask")
        plan = outside.plan_outside(store, id, url, model, prompt, rows)
        if posted.get("agreed") != plan.endpoint.url or "change" in posted:
            return _show_rivals(request, store, id, posted, None if "change" in posted else plan)
        if key:
            credentials.save_endpoint_key(store, plan.endpoint.url, key)
    except InputError as error:
        return _show_rivals(request, store, id, posted, plan, str(error))
    return redirect(request, f"/scorings/{outside.start_outside(store, plan).id}")


def whole_number(text: str, what: str) -> int | None:
    if not (digits := text.strip()):
        return None
    if not (digits.isdecimal() and len(digits) < 10):
        raise InputError(f"Give {what} in digits, such as 100.")
    return int(digits)
