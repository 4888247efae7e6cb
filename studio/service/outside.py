"""Comparing a run with an outside model, which is asked the prompts that the run has answered."""

import shutil
from dataclasses import dataclass

from pydantic import ValidationError

from ..data.records import RecordWriter
from ..errors import ConflictError, InputError
from ..files import as_text, write_whole
from ..grading.judge import recipient, what_is_sent
from ..openai_client import Endpoint
from ..protocol.outside import GIVEN_ANSWERS, GIVEN_VERDICT, OutsideModel
from ..queue import states
from ..recipe.parsing import explain
from ..store.database import Store
from ..store.json_columns import readable
from ..store.tables import Evaluation
from . import records
from .answers import AnswerSet, open_answers
from .runs import find_run

MAX_PROMPT = 100_000


@dataclass(frozen=True)
class OutsidePlan:
    """What would be sent, and to whom. Making one sends nothing."""

    source: AnswerSet
    outside: OutsideModel
    endpoint: Endpoint
    prompts: int

    @property
    def warnings(self) -> list[str]:
        sent = f"This sends {self.prompts:,} prompt{'s' * (self.prompts != 1)} to {recipient(self.endpoint)}."
        recipe = self.source.run.recipe
        return [sent, *what_is_sent([*recipe.graders, *recipe.rewards])]


def plan_outside(
    store: Store, run_or_scoring_id: str, url: str, model: str, prompt: str = "", answers: int | None = None
) -> OutsidePlan:
    source = open_answers(store, run_or_scoring_id)
    readable(source.run.recipe)
    if not source.verdict.answered:
        raise ConflictError(f"{source.run.name} has no answers to compare with. Score it on a dataset first.")
    if not model.strip():
        raise InputError("Give the model's name, as the server at that address knows it.")
    if answers is not None and answers < 1:
        raise InputError("Ask at least one row, or leave the number out to ask them all.")
    if len(prompt) > MAX_PROMPT:
        raise InputError(f"The prompt is over the limit of {MAX_PROMPT:,} characters. Shorten it.")
    try:
        endpoint = Endpoint(url=as_text(url), model=as_text(model.strip()))
    except ValidationError as error:
        raise InputError(explain(error.errors()[0])[1]) from None
    outside = OutsideModel(url=endpoint.url, model=endpoint.model, prompt=as_text(prompt.strip()))
    total = source.verdict.answered
    return OutsidePlan(source, outside, endpoint, min(answers or total, total))


def start_outside(store: Store, plan: OutsidePlan) -> Evaluation:
    """The same comparison, if it is still under way, is given back."""
    source, job = plan.source, plan.source.job
    is_scoring = isinstance(job, Evaluation)
    same = {
        "run_id": source.run.id,
        "dataset_id": source.dataset_id,
        "checkpoint": job.checkpoint if isinstance(job, Evaluation) else None,
        "answers": plan.prompts,
        "outside": plan.outside,
    }
    name = job.dataset_name if is_scoring else "the held-out rows"
    evaluation = Evaluation.model_validate({**same, "dataset_name": name, "stage": "ask"})
    folder, queued = store.folder(evaluation).path, False
    try:
        # A copy, so that the scoring that they come from may be deleted meanwhile.
        with RecordWriter(folder / GIVEN_ANSWERS) as writer:
            for place, row in enumerate(source.rows):
                writer.add_encoded(place, row.model_dump_json().encode())
        # A scoring's warnings hold here too, such as that the run has trained on its rows.
        doubts = source.verdict.warnings if is_scoring else []
        write_whole(folder / GIVEN_VERDICT, source.verdict.model_copy(update={"warnings": doubts}))
        with store.write() as session:
            find_run(session, source.run.id)
            if earlier := records.under_way(session, Evaluation, **same):
                return earlier
            states.enqueue(session, evaluation)
        queued = True
        return evaluation
    finally:
        if not queued:
            shutil.rmtree(folder, ignore_errors=True)
