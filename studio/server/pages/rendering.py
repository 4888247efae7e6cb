"""What every page route shares: templates, redirects, posted forms and the error page."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...data.limits import MAX_UPLOAD_BYTES
from ...protocol.verdict import HEADLINES
from ...service import comparing, editing, lineage, run_lists, storage
from ...tasks import task_named
from .icons import icon
from .images import pictured
from .recipe_form import form_fields
from .terms import term
from .wording import FILTERS

PAGE_SIZE = 50
# Back must show what was entered since, not a stored copy.
NOT_STORED = {"Cache-Control": "no-store"}

_templates = Environment(
    loader=FileSystemLoader(str(files("tuneloft.web") / "templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {function.__name__: function for function in (*FILTERS, pictured, task_named)}
_templates.globals |= {
    "fields": form_fields(),
    "headlines": HEADLINES,
    "icon": icon,
    "term": term,
    "page_size": PAGE_SIZE,
    "most_upload_bytes": MAX_UPLOAD_BYTES,
}


_ask_the_store: list[Callable[..., object]] = [
    storage.removal_of,
    comparing.missing_runs,
    editing.unsaved_of,
    lineage.newer_data,
    run_lists.activity,
]
Lookup = TypeVar("Lookup", bound=Callable[..., object])


def for_templates(function: Lookup) -> Lookup:
    """Any template may call it by name, without its first argument, the store."""
    _ask_the_store.append(function)
    return function


def render(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    """Templates start each address with `root`, the prefix that a proxy serves the studio under."""
    lookups = {function.__name__: partial(function, request.app.state.store) for function in _ask_the_store}
    page = _templates.get_template(template).render(lookups | context, root=root_of(request))
    return HTMLResponse(page, status, NOT_STORED)


def redirect(request: Request, path: str) -> Response:
    if from_htmx(request):
        return Response(headers={"HX-Redirect": root_of(request) + path})
    return RedirectResponse(root_of(request) + path, 303)


def error_page(request: Request, status: int, message: str) -> Response:
    if from_htmx(request):
        # The page that asked stays, and shows this at its foot.
        return PlainTextResponse(message, status)
    # It names no runs: the visitor may not be signed in, or the database may be what failed.
    return render(
        request, "error.html", status, missing=status == 404, message=message, activity=lambda: None
    )


def from_htmx(request: Request) -> bool:
    return "HX-Request" in request.headers


def root_of(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


async def _posted(request: Request) -> dict[str, str]:
    # Browsers send every line break as CRLF, which a template would carry into training.
    form = await request.form()
    return {name: text.replace("\r\n", "\n") for name, text in form.items() if isinstance(text, str)}


Posted = Annotated[dict[str, str], Depends(_posted)]
