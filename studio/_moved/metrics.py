"""The metric table as it was while each metric had a column."""

import inspect
from typing import Any

from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import registry
from sqlmodel import SQLModel

from ..protocol.events import StepMetrics
from ..store.history import COMMON, METRICS


class Measurements(SQLModel, StepMetrics):
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    reward: float | None = None
    rewards: dict[str, float | None] | None = None
    kl: float | None = None
    completion_length: float | None = None
    cut_off_share: float | None = None
    no_spread_share: float | None = None
    ranks: list[dict[str, float]] | None = None


class ReleasedMetricView(Measurements):
    held_out_loss: float | None = None


class _MetricFields(Measurements):
    run_id: str
    event_id: int


MEASURED = list(Measurements.model_fields)
OF_EVERY_RUN = frozenset(COMMON)


class Metric:
    """A second mapping of the table, in which a former column can be read, set and queried by its name."""

    __signature__ = inspect.signature(_MetricFields)
    model_fields = _MetricFields.model_fields
    extras: Any

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return _MetricFields.model_validate(self).model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        return _MetricFields.model_validate(self).model_dump_json(**options)


def _former_column(name: str) -> hybrid_property[Any]:
    def read(row: Metric) -> Any:
        return (row.extras or {}).get(name)

    def write(row: Metric, value: Any) -> None:
        extras = {**(row.extras or {}), name: value}
        row.extras = {key: one for key, one in extras.items() if one is not None} or None

    def query(_: type[Metric]) -> Any:
        value = METRICS.c.extras[name]
        return (value if name in ("rewards", "ranks") else value.as_float()).label(name)

    return hybrid_property(read, write, expr=query)


registry().map_imperatively(Metric, METRICS)
for _name in MEASURED[len(COMMON) :]:
    setattr(Metric, _name, _former_column(_name))
