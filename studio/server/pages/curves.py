"""A run's measurements as its charts read them."""

import math
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

from sqlalchemy import Select, func

from ...store.database import Store
from ...store.history import METRICS
from ...store.tables import Run

# web/static/curves.js lists the same.
COLUMNS = ("step", "loss", "memory_bytes", "learning_rate", "grad_norm", "tokens_per_second")
STEPS_AT_ONCE = 4000


def packed_curves(store: Store, run: Run) -> Iterator[bytes]:
    """A row of 32-bit floats for every step, with infinity for what was not measured.

    At 24 bytes a step nothing needs thinning, so zooming and smoothing are exact and need no more requests.
    """
    query: Select[Any] = Select(*(func.coalesce(METRICS.c[name], math.inf) for name in COLUMNS))
    query = query.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id)
    with store.read() as session, session.connection().execute(query) as result:
        # The driver's own tuples: wrapping each in a Row takes longer than reading it.
        while rows := result.cursor.fetchmany(STEPS_AT_ONCE):
            yield array("f", chain.from_iterable(rows)).tobytes()


def recent_mean(store: Store, run: Run, column: str, steps: int) -> float | None:
    newest: Select[Any] = Select(METRICS.c[column])
    newest = newest.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id.desc())
    with store.read() as session:
        return session.connection().scalar(Select(func.avg(newest.limit(steps).subquery().c[column])))
