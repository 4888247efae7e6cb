"""The scheduler that a recipe names."""

from ...cluster import Target
from ...store.database import Store
from ...store.tables import Run
from .kubernetes import Kubernetes
from .scheduler import Scheduler
from .slurm import Slurm

SCHEDULERS: dict[Target, type[Scheduler]] = {"slurm": Slurm, "kubernetes": Kubernetes}


def scheduler_of(store: Store, run: Run) -> Scheduler:
    assert run.recipe.cluster
    return SCHEDULERS[run.recipe.cluster.target](store, run)
