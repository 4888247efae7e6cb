"""Runs side by side: the settings that differ, their scores, and their metrics for a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.downloading import FORMULA_STARTS as FORMULA_STARTS
from ..data.downloading import without_formula
from ..errors import InputError, NotFoundError
from ..store import history
from ..store.database import Store
from ..store.tables import Run
from .runs import find_run, run_history
from .scores import ScoreGroup, score_table, versioned
from .versions import surviving_family

MAX_COMPARED = 64
# With these, the held-out loss is of other rows, other tokens or another part of each row.
CHANGE_THE_MEASURE = (
    *("model", "dataset", "dataset_config", "dataset_split", "eval_dataset", "holdout", "seed"),
    *("eval_dataset_config", "eval_dataset_split", "chat_template", "max_rows"),
    *("system", "prompt", "answer", "task", "train_on", "thinking", "special_tokens", "max_length"),
    *("image", "max_image_size"),
)
OF_VERSIONS = (
    "These runs have different versions of one dataset. Each one's own loss and scores go by its own "
    "version's expected answers. Two runs on the same rows are both marked against the later version."
)
_BESIDES_THE_DATA = set(CHANGE_THE_MEASURE) - {"dataset"}
# Programs may read these by position, so any other metric follows them, and only where a run has it.
CSV_COLUMNS = [
    *("run_id", "run_name", *history.COMMON, "reward_margin", "reward_accuracy", "reward", "kl"),
    *("completion_length", "cut_off_share", "no_spread_share", "held_out_loss"),
]
OF_EACH_RANK = ("tokens", "seconds", "memory_bytes")


@dataclass(frozen=True)
class RunComparison:
    runs: list[Run]
    # For each setting that is not the same in all, its value in each run.
    differences: dict[str, list[Any]]
    caveat: str | None
    scores: list[ScoreGroup] = field(default_factory=list)


def compare(store: Store, ids_or_names: Sequence[str]) -> RunComparison:
    runs = find_runs(store, ids_or_names)
    differences = differences_between(runs)
    caveat = caveat_for(differences)
    if _are_clones(runs) and "dataset" in differences and differences.keys().isdisjoint(_BESIDES_THE_DATA):
        caveat = OF_VERSIONS if _one_family(store, runs) else caveat
    return RunComparison(runs, differences, caveat, score_table(store, runs))


def _are_clones(runs: Sequence[Run]) -> bool:
    """Of one another, so that they hold out the same prompts."""
    ids = {run.id for run in runs}
    return sum(run.recipe.cloned_from not in ids for run in runs) == 1


def _one_family(store: Store, runs: Sequence[Run]) -> bool:
    with store.read() as session:
        family = {dataset.id for dataset in surviving_family(session, runs[0].dataset_id)}
    return all(run.dataset_id in family for run in runs)


def find_runs(store: Store, ids_or_names: Sequence[str]) -> list[Run]:
    if not 1 <= len(ids_or_names) <= MAX_COMPARED:
        raise InputError(f"Choose from 1 to {MAX_COMPARED} runs to compare.")
    with store.read() as session:
        return list({(run := find_run(session, name)).id: run for name in ids_or_names}.values())


def missing_runs(store: Store, ids_or_names: Sequence[str]) -> list[str]:
    """A link outlives the runs that it names."""
    missing = []
    with store.read() as session:
        for name in dict.fromkeys(ids_or_names[:MAX_COMPARED]):
            try:
                find_run(session, name)
            except NotFoundError:
                missing.append(name)
    return missing


def differences_between(runs: Sequence[Run]) -> dict[str, list[Any]]:
    settings = [_settings(run) for run in runs]
    columns = {name: [one[name] for one in settings] for name in (settings[0] if runs else ())}
    differing = {name: values for name, values in columns.items() if any(v != values[0] for v in values)}
    if "dataset" in differing:
        names = [versioned(run.dataset_name, run.dataset_version) for run in runs]
        if len(set(names)) == len(set(differing["dataset"])):
            differing["dataset"] = names
    return differing


def _settings(run: Run) -> dict[str, Any]:
    """The recipe with what the studio chose for it, and with rows known by content, not by path."""
    settings = run.recipe.model_dump(exclude={"name", "cloned_from"})
    settings |= {"dataset": run.dataset_id, "eval_dataset": run.eval_dataset_id}
    if run.prepared:
        learning = run.prepared.plan.learning
        settings |= {
            "task": run.prepared.audit.task,
            "method": run.method,
            "learning_rate": learning.learning_rate,
            "batch_size": learning.batch_size,
        }
    return settings


def caveat_for(differences: dict[str, list[Any]]) -> str | None:
    if not (settings := [name for name in CHANGE_THE_MEASURE if name in differences]):
        return None
    return (
        f"These runs differ in {', '.join(settings)}, so their held-out losses may not measure the same "
        "thing. To choose between them, score each on one dataset."
    )


def metrics_csv(store: Store, runs: Sequence[Run]) -> Iterator[str]:
    """A row for each step of each run. The byte order mark tells Excel that names are in UTF-8."""
    rewards = dict.fromkeys(f"reward:{reward.name}" for run in runs for reward in run.recipe.rewards)
    sizes = [run.recipe.world_size for run in runs if run.recipe.is_distributed]
    ranks = [f"rank{rank}:{name}" for rank in range(max(sizes, default=0)) for name in OF_EACH_RANK]
    with store.read() as session:
        reported = [name for run in runs for name in history.extra_numbers(session, run)]
    columns = list(dict.fromkeys([*CSV_COLUMNS, *rewards, *ranks, *reported]))
    yield "\ufeff" + _csv_lines(columns, [dict(zip(columns, columns, strict=True))])
    for run in runs:
        # An id such as 12e4567890 would be read as a number.
        labels = {"run_id": f"run-{run.id}", "run_name": without_formula(run.name)}
        yield _csv_lines(columns, ({**labels, **_flat(row)} for row in run_history(store, run.id).metrics))


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    rewards = {f"reward:{name}": value for name, value in row.get("rewards", {}).items()}
    ranks = enumerate(row.get("ranks", []))
    return row | rewards | {f"rank{rank}:{name}": value for rank, its in ranks for name, value in its.items()}


def _csv_lines(columns: list[str], rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    csv.DictWriter(text, columns, extrasaction="ignore").writerows(rows)
    return text.getvalue()
