"""The one place where errors become responses: JSON under /api, a page elsewhere."""

import errno
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ..errors import ConflictError, InputError, NotFoundError, TuneloftError
from ..recipe import RecipeError
from .pages import error_page

STATUSES = {RecipeError: 422, NotFoundError: 404, ConflictError: 409, InputError: 400, TuneloftError: 500}


class Failure(BaseModel):
    detail: str
    # For a recipe or a parameter: what is wrong, by field.
    problems: dict[str, str] = {}


def inner_path(request: Request) -> str:
    """The path without the prefix that a proxy serves the studio under."""
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", ""))


def refuse(request: Request, status: int, message: str, problems: dict[str, str] | None = None) -> Response:
    if not inner_path(request).startswith("/api/"):
        return error_page(request, status, message)
    return JSONResponse(Failure(detail=message, problems=problems or {}).model_dump(), status)


def translate_errors(app: FastAPI) -> None:
    @app.exception_handler(TuneloftError)
    def ours(request: Request, error: TuneloftError) -> Response:
        status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
        return refuse(request, status, str(error), error.problems if isinstance(error, RecipeError) else None)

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
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        home = request.app.state.store.home.root
        return refuse(request, 507, f"The disk that holds {home} is full. Free some space and try again.")


def _explain(mistake: dict[str, Any]) -> tuple[str, str]:
    if mistake["type"] == "json_invalid":
        return "body", f"This is not valid JSON: {mistake['ctx']['error']}."
    if mistake["type"] == "dict_type":
        return "body", "Send a JSON object, with the header `Content-Type: application/json`."
    return str(mistake["loc"][-1]), mistake["msg"] + "."
