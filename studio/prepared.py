"""What jobs leave behind for each other and for the studio."""

from pathlib import Path

from pydantic import BaseModel

from .data.audit import Audit
from .job_folder import ExportFormat
from .planning.plan import Plan


class Snapshot(BaseModel):
    """One fixed copy of a model, which the audit, the trainer and the merge all read."""

    name: str
    # The Hub commit; None for a folder.
    commit: str | None
    path: Path
    weight_bytes: int


class Prepared(BaseModel):
    model: Snapshot
    audit: Audit
    plan: Plan
    # Formats that this run can be exported to.
    exports: list[ExportFormat]


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class ExportReport(BaseModel):
    format: ExportFormat
    verified: bool
    checks: list[Check]
    size_bytes: int
