"""What jobs leave behind for each other and for the studio."""

from pathlib import Path

from pydantic import BaseModel

from ..data.audit.report import Audit
from ..planning.plan import Plan
from ..recipe import Method
from .specs import ExportFormat, Quantisation
from .verdict import Verdict

QUANTISATIONS: dict[Quantisation, str] = {
    "Q4_K_M": "The smallest, and the usual choice for large models. Answers can change, most in small ones.",
    "Q5_K_M": "A little larger than Q4_K_M, and closer to what you trained.",
    "Q6_K": "Close to what you trained, in less room than Q8_0.",
    "Q8_0": "About half the size of the merged model, and nearly as exact.",
    "bf16": "Not quantised, in the number format that most models are published in.",
    "f16": "Not quantised, in the number format that older GPUs compute faster.",
}
# In an export job's folder, once its checks have run.
REPORT_FILE = "report.json"
# Of the checks' process, when it could not run the export. The first check that it wrote then says why.
UNCHECKED_STATUS = 3


class Fingerprint(BaseModel, frozen=True):
    """A model's content, as `models.fingerprints` takes it."""

    config: str
    weights: str


class Snapshot(BaseModel):
    """One fixed copy of a model, which the audit, the trainer and the merge all read."""

    name: str
    # The Hub commit; None for a folder.
    commit: str | None
    path: Path
    weight_bytes: int
    # Taken when a run is prepared. Runs of 0.1.0 have none.
    fingerprint: Fingerprint | None = None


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


class Checked(BaseModel):
    checks: list[Check]
    # Why the export could not be run here. Those checks are then left out, and none has failed for it.
    unchecked: str | None = None
    notes: list[str] = []


class ExportReport(BaseModel):
    format: ExportFormat
    # Every check was made, and passed.
    verified: bool
    checks: list[Check]
    # As in `Checked`.
    unchecked: str | None = None
    size_bytes: int
    # For GGUF alone.
    quantisation: Quantisation | None = None
    # The training step that the weights are from.
    step: int | None = None
    notes: list[str] = []

    @property
    def downloadable(self) -> bool:
        return self.verified or (bool(self.unchecked) and all(check.passed for check in self.checks))


class PushReport(BaseModel):
    url: str
    private: bool


class Outcome(BaseModel):
    method: Method
    # The last step trained, and the one whose weights are the result.
    step: int
    result_step: int
    loss: float | None
    held_out_loss: float | None
    step_seconds: float | None
    predicted_step_seconds: float
    peak_bytes: int
    verdict: Verdict | None = None
