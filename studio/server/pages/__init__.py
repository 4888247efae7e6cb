"""The pages. A module's routes render the templates in web/templates, and are served if it has a `router`."""

from importlib import import_module
from pkgutil import iter_modules

from fastapi import APIRouter

from . import runs

_others = [
    import_module(f".{found.name}", __name__) for found in iter_modules(__path__) if found.name != "runs"
]
# The first page is among the runs'.
routers: list[APIRouter] = [module.router for module in (runs, *_others) if hasattr(module, "router")]
