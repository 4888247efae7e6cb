"""Several runs' task scores in one table: on their held-out rows, and on each dataset they were scored on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlmodel import col, select

from ..errors import InputError
from ..protocol.verdict import MEASURES, Comparison, Verdict
from ..store.database import Store
from ..store.tables import Dataset, Evaluation, Run

HELD_OUT = "Held-out rows"


class ScoreLine(BaseModel):
    # What a sweep is ranked by: `json_match`, `fields.intent`, or for a scoring `DATASET_ID:json_match`.
    key: str
    title: str
    lower_is_better: bool
    # By a run's id: its figure, and that in words.
    values: dict[str, float] = {}
    shown: dict[str, str] = {}

    @property
    def best(self) -> list[str]:
        """The runs with the best figure. There are none where all are level."""
        if len(set(self.shown.values())) < 2:
            return []
        top = (min if self.lower_is_better else max)(self.values.values())
        return [id for id, value in self.values.items() if value == top]


class ScoreGroup(BaseModel):
    title: str
    # None for each run's own held-out rows.
    dataset_id: str | None
    # By a run's id: the job that has its verdict, and how many answers that has.
    jobs: dict[str, str]
    answered: dict[str, int]
    lines: list[ScoreLine]


def _own_scorings(store: Store, runs: Sequence[Run]) -> list[Evaluation]:
    """Newest first. Those of a checkpoint or against an outside model say nothing of how the runs rank."""
    of_runs = select(Evaluation).where(col(Evaluation.run_id).in_([run.id for run in runs]))
    with store.read() as session:
        found = session.exec(of_runs.order_by(col(Evaluation.created_at).desc()))
        return [job for job in found if job.checkpoint is None and not job.outside]


def scorings_of(store: Store, runs: Sequence[Run]) -> dict[str, dict[str, Evaluation]]:
    """By dataset and then by run, the newest with a verdict. One with answers goes before one without."""
    found: dict[str, dict[str, Evaluation]] = {}
    for job in sorted(_own_scorings(store, runs), key=lambda job: not (job.verdict and job.verdict.answered)):
        if job.verdict:
            found.setdefault(job.dataset_id, {}).setdefault(job.run_id, job)
    return found


def unfinished_scorings(store: Store, runs: Sequence[Run]) -> list[Evaluation]:
    """Those that are under way, or that failed and have not been tried again."""
    newest = {(job.run_id, job.dataset_id): job for job in reversed(_own_scorings(store, runs))}
    return [job for job in newest.values() if job.active or job.error]


def score_table(store: Store, runs: Sequence[Run]) -> list[ScoreGroup]:
    groups = [_group(HELD_OUT, None, {run.id: run for run in runs})]
    for dataset_id, jobs in scorings_of(store, runs).items():
        with store.read() as session:
            dataset = session.get(Dataset, dataset_id)
        name = versioned(next(iter(jobs.values())).dataset_name, dataset.version if dataset else 1)
        groups.append(_group(name, dataset_id, jobs))
    return [group for group in groups if group.lines]


def versioned(name: str, version: int) -> str:
    return f"{name} v{version}" if version > 1 else name


def _group(title: str, dataset_id: str | None, jobs: Mapping[str, Run | Evaluation]) -> ScoreGroup:
    verdicts = {id: job.verdict for id, job in jobs.items() if job.verdict}
    lines: dict[str, ScoreLine] = {}
    for id, verdict in verdicts.items():
        for name, figure in _figures(verdict):
            # A run's own held-out loss stands beside its settings.
            if dataset_id or name != "loss":
                key, lower = (
                    f"{dataset_id}:{name}" if dataset_id else name,
                    MEASURES[figure.name].lower_is_better,
                )
                line = lines.setdefault(key, ScoreLine(key=key, title=figure.title, lower_is_better=lower))
                line.values[id], line.shown[id] = figure.tuned, figure.show(figure.tuned)
    return ScoreGroup(
        title=title,
        dataset_id=dataset_id,
        jobs={id: jobs[id].id for id in verdicts},
        answered={id: verdict.answered for id, verdict in verdicts.items()},
        lines=list(lines.values()),
    )


def _figures(verdict: Verdict) -> Iterator[tuple[str, Comparison]]:
    """By the names that `Scores.figures` gives them, the main measure first."""
    for one in sorted(verdict.comparisons, key=lambda one: (one.name != verdict.measure, "loss" in one.name)):
        if one.name == "grader":
            yield f"graders.{one.called}", one
        # A judge's preference is over each run's own base, and so is no score of the run alone.
        elif one.name != "preferred":
            yield "accuracy" if one.name == "exact_match" and one.called else one.name, one
        if one.name == "json_match":
            for key, share in (verdict.tuned.fields or {}).items():
                of_field: dict[str, Any] = {"called": f"Field {key}", "tuned": share}
                yield f"fields.{key}", one.model_copy(update=of_field)


def find_line(groups: Sequence[ScoreGroup], key: str) -> tuple[ScoreGroup, ScoreLine]:
    """A dataset's name does as well as its id."""
    lines = [(group, line) for group in groups for line in group.lines]
    for group, line in lines:
        if key in (line.key, line.key.replace(f"{group.dataset_id}:", f"{group.title}:", 1)):
            return group, line
    if not lines:
        raise InputError(
            f"No run has a verdict yet, so none has the score {key!r}. Ask when one has finished."
        )
    raise InputError(f"No run has the score {key!r}. Choose from {', '.join(line.key for _, line in lines)}.")
