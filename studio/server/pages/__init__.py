"""The pages. Each module's routes render the templates in the folder of the same name in web/templates."""

from fastapi import APIRouter

from . import data_step, datasets, review_step, runs, wizard
from .rendering import error_page

__all__ = ["error_page", "router"]

router = APIRouter()
for module in (runs, datasets, wizard, data_step, review_step):
    router.include_router(module.router)
