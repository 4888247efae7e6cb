"""A kind of job is declared in full, or a test says what is missing."""

from importlib.util import find_spec
from typing import get_args

from sqlmodel import SQLModel

from tuneloft.protocol.specs import STAGES, Spec
from tuneloft.queue.kinds import KINDS
from tuneloft.store import tables


def test_every_spec_has_a_stage_whose_module_exists():
    specs = get_args(get_args(Spec)[0])

    assert {kind for spec in specs for kind in get_args(spec.model_fields["kind"].annotation)} == set(STAGES)
    assert [name for name, one in STAGES.items() if not find_spec(f"tuneloft.worker.jobs.{one.module}")] == []


def test_every_table_of_jobs_has_a_kind():
    of_jobs = {name for name, table in SQLModel.metadata.tables.items() if "stage" in table.c}

    assert {table.__tablename__ for table in KINDS} == of_jobs
    assert set(tables.JOB_TABLES) == set(KINDS)


def test_a_kind_that_belongs_to_a_run_says_what_it_does_to_it():
    assert all(kind.done_to_run for table, kind in KINDS.items() if "run_id" in table.model_fields)
