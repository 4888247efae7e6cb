"""The one place where errors become responses: JSON under /api, OpenAI's under /v1, else a page."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..data import limits
from ..errors import ConflictError, DeviceBusyError, InputError, NotFoundError, TuneloftError
from ..files import NO_ROOM
from ..recipe import RecipeError
from ..store.database import DiskFullError
from .dependencies import MAX_UPLOAD_BYTES
from .pages.rendering import error_page

STATUSES = {
    RecipeError: 422,
    NotFoundError: 404,
    ConflictError: 409,
    InputError: 400,
    DeviceBusyError: 503,
    DiskFullError: 507,
    TuneloftError: 500,
}
OPENAI_CODES = {401: "invalid_api_key", 503: "device_busy"}
# For every route that does not take a file.
MAX_BODY_BYTES = 2 * 2**20
# These may hold images.
CHAT_ROUTES, MAX_CHAT_BYTES = ("/api/chat", "/v1/chat/completions"), 32 * 2**20
# How their paths end. The FastAPI that vLLM allows has no limit of each route's own.
UPLOAD_ROUTES = ("/datasets", "/upload")


class Failure(BaseModel):
    detail: str
    # For a recipe or a parameter: what is wrong, by field.
    problems: dict[str, str] = {}


def inner_path(request: Request) -> str:
    """The path without the prefix that a proxy serves the studio under."""
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", ""))


def status_of(error: TuneloftError) -> int:
    return next(status for kind, status in STATUSES.items() if isinstance(error, kind))


def openai_error(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": OPENAI_CODES.get(status)}}


def refuse(request: Request, status: int, message: str, problems: dict[str, str] | None = None) -> Response:
    if inner_path(request).startswith("/v1/"):
        status = 400 if status == 422 else status
        document = openai_error(status, message, next(iter(problems or {}), None))
        # OpenAI's clients would repeat a 409 in silence, and would sleep through a 503's long wait.
        return JSONResponse(document, status, {"X-Should-Retry": "false"})
    if not inner_path(request).startswith("/api/"):
        return error_page(request, status, message)
    return JSONResponse(Failure(detail=message, problems=problems or {}).model_dump(), status)


class BodyLimit:
    """Starlette's limit on a request's size, whose own answer names neither the limit nor the fix."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, explained = scope.get("path", ""), False
        usual = MAX_CHAT_BYTES if path.endswith(CHAT_ROUTES) else MAX_BODY_BYTES
        limit = MAX_UPLOAD_BYTES if path.endswith(UPLOAD_ROUTES) else usual

        async def send_explained(message: Message) -> None:
            nonlocal explained
            if message.get("status") == 413:
                explained = True
                await refuse(Request(scope), 413, _too_large(limit))(scope, receive, send)
            elif not explained:
                await send(message)

        await RequestBodyLimitMiddleware(self._app, limit)(scope, receive, send_explained)


def _too_large(limit: int) -> str:
    if limit == MAX_CHAT_BYTES:
        return (
            f"The request is over the limit of {limit >> 20} MiB. Send fewer or smaller images, or less text."
        )
    if limit > MAX_BODY_BYTES:
        return f"The file is over the limit of {limits.MAX_UPLOAD_BYTES >> 30} GB. Upload a part of it."
    return (
        f"The request is over the limit of {limit >> 20} MiB. Shorten its text. "
        "Rows belong in a dataset, which is uploaded by itself."
    )


def translate_errors(app: FastAPI) -> None:
    @app.exception_handler(TuneloftError)
    def ours(request: Request, error: TuneloftError) -> Response:
        problems = error.problems if isinstance(error, RecipeError) else None
        response = refuse(request, status_of(error), str(error), problems)
        if isinstance(error, DeviceBusyError):
            response.headers["Retry-After"] = str(error.retry_after)
        return response

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        return ours(request, RecipeError(dict(map(_explain, error.errors()))))

    @app.exception_handler(HTTPException)
    def http(request: Request, error: HTTPException) -> Response:
        # FastAPI calls any failure to read an upload a bad request.
        if isinstance(error.__cause__, OSError):
            return disk(request, error.__cause__)
        response = refuse(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(OSError)
    def disk(request: Request, error: OSError) -> Response:
        if error.errno not in NO_ROOM:
            raise error
        home = request.app.state.store.home.root
        return refuse(request, 507, f"The disk that holds {home} is full. Free some space and try again.")


def _explain(mistake: dict[str, Any]) -> tuple[str, str]:
    if mistake["type"] == "json_invalid":
        return "body", f"This is not valid JSON: {mistake['ctx']['error']}."
    if mistake["type"] in ("dict_type", "model_attributes_type") and len(mistake["loc"]) == 1:
        return "body", "Send a JSON object, with the header `Content-Type: application/json`."
    # The place is where in the request, then the field, then where in its value.
    return str(mistake["loc"][:2][-1]), mistake["msg"].removeprefix("Value error, ") + "."
