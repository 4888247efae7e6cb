"""The worker's and the terminal's own tables of the kinds of job."""

from ..protocol.specs import STAGES

MODULES = {name: f".jobs.{stage.module}" for name, stage in STAGES.items()}
WITHOUT_TORCH = ("import", "prepare", "push", "try", "fetch")
DOING = {name: stage.doing for name, stage in STAGES.items()}
