"""What jobs leave behind for each other and for the studio."""

from pathlib import Path

from pydantic import BaseModel

from .data.audit import Audit
from .job_folder import ExportFormat, Quantisation
from .planning.plan import Plan

QUANTISATIONS: dict[Quantisation, str] = {
    "f16": "As large as the merged model, and as exact.",
    "Q8_0": "About half the size, and nearly as exact.",
    "Q4_K_M": "About a third of the size. Answers can change, most in small models.",
}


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
    # Why each of the others is not offered.
    export_limits: dict[ExportFormat, str] = {}


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class ExportReport(BaseModel):
    format: ExportFormat
    verified: bool
    checks: list[Check]
    size_bytes: int
    # For GGUF alone.
    quantisation: Quantisation | None = None
    # The training step that the weights are from.
    step: int | None = None
    notes: list[str] = []


class PushReport(BaseModel):
    url: str
    private: bool
