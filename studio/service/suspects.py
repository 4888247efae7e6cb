"""A run's suspect rows: those that its model finds unlikely, and those that contradict each other."""

from pydantic import ValidationError

from ..errors import ConflictError, NotFoundError
from ..protocol.suspects import SUSPECTS, Suspects
from ..store.database import Store
from ..store.tables import Status
from ..tasks import task_named
from .runs import get_run


class RunSuspects(Suspects):
    # The version of the data that the row numbers refer to.
    dataset_id: str | None


def suspects_of(store: Store, run_id_or_name: str) -> RunSuspects:
    run = get_run(store, run_id_or_name)
    if task_named(run.recipe.task).writes_answers:
        raise NotFoundError(f"{run.name} wrote its own answers, so none of its rows can be suspect.")
    if run.status != Status.finished:
        raise ConflictError(f"{run.name} has not finished. Suspect rows are listed once it has.")
    try:
        found = Suspects.model_validate_json((store.folder(run).path / SUSPECTS).read_bytes())
    except (FileNotFoundError, ValidationError):
        raise NotFoundError(
            f"{run.name} has no list of suspect rows: the search did not end, or an earlier Tuneloft trained "
            "it. Clone the run to get one."
        ) from None
    return RunSuspects(**dict(found), dataset_id=run.dataset_id)
