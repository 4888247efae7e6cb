"""The pages. A module's routes render the templates in web/templates, and are served if it has a `router`."""

from importlib import import_module
from pkgutil import iter_modules

from fastapi import APIRouter

router = APIRouter()
for found in iter_modules(__path__):
    if routes := getattr(import_module(f".{found.name}", __name__), "router", None):
        router.include_router(routes)
