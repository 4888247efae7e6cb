"""The pages. Each module's routes render the templates in the folder of the same name in web/templates."""

from fastapi import APIRouter

from . import (
    comparing,
    data_step,
    datasets,
    exports,
    machine,
    playground,
    review_step,
    rewards_step,
    runs,
    sweep_step,
    verdicts,
    wizard,
)
from .rendering import error_page

__all__ = ["error_page", "router"]

router = APIRouter()
for module in (
    datasets,
    wizard,
    data_step,
    rewards_step,
    review_step,
    sweep_step,
    runs,
    verdicts,
    exports,
    comparing,
    playground,
    machine,
):
    router.include_router(module.router)
