"""Puts the server together, takes a port, says where the studio is, and serves until interrupted."""

import asyncio
import errno
import os
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from urllib.parse import urlencode

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from .. import __version__
from ..errors import InputError
from ..queue.dispatcher import Dispatcher
from ..queue.waiting import register
from ..store.database import Store
from . import pages
from .access import FOR_PROGRAMS, AccessControl
from .failures import BodyLimit, Failure, inner_path, translate_errors
from .streams import Feed

DEFAULT_PORT = 8642
PORTS_TO_TRY = 20
EVERY_INTERFACE = ("0.0.0.0", "::", "")
# By the first part of a page's path.
SIGNS: dict[str, register.Sign] = {"new": "wizard", "runs": "result", "playground": "result"}


def create_app(store: Store, host_names: Collection[str] = ()) -> FastAPI:
    """`host_names` are those it answers to, besides localhost and addresses."""
    app = _app_with_pages(store, host_names)
    _add_api(app)
    return app


def _app_with_pages(store: Store, host_names: Collection[str]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.feed = Feed(store)
        watching = asyncio.create_task(app.state.feed.watch())
        # Most often a studio is opened to train.
        register.note(store.home, "visit")
        register.note(store.home, "wizard")
        with Dispatcher(store).in_background():
            yield
        watching.cancel()

    app = FastAPI(
        title="Tuneloft",
        version=__version__,
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        # These two pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    app.state.store = store
    # FastAPI builds a router's routes when a request first gets that far, so what a browser needs is first.
    for name in ("static", "vendor"):
        app.mount(f"/{name}", StaticFiles(directory=str(files("tuneloft.web") / name)), name=name)
    for router in pages.routers:
        app.include_router(router, include_in_schema=False, dependencies=[Depends(_note_visit)])
    app.add_middleware(BodyLimit)
    app.add_middleware(AccessControl, home=store.home, host_names=host_names)
    translate_errors(app)
    return app


def _add_api(app: FastAPI) -> None:
    from .api import exports, generations, images, machine, playground, results, runs, v1, versions

    for routes in (runs, results, exports, generations, images, machine, playground, versions):
        app.include_router(routes.router, prefix="/api", responses={"4XX": {"model": Failure}})
    app.include_router(v1.router)


class _ApiOnFirstUse:
    """Building the API's routes would hold up the first page, which needs none of them."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._has_api = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            not self._has_api
            and scope["type"] == "http"
            and inner_path(Request(scope)).startswith(FOR_PROGRAMS)
        ):
            _add_api(self._app)
            self._has_api = True
        await self._app(scope, receive, send)


async def _note_visit(request: Request) -> None:
    """So that a worker is waiting for what the visitor will ask next. Pages also refresh by themselves."""
    if "HX-Request" not in request.headers:
        home, section = request.app.state.store.home, request.scope["route"].path.split("/")[1]
        register.note(home, "visit")
        if sign := SIGNS.get(section):
            register.note(home, sign)


def serve(
    store: Store,
    host: str = "127.0.0.1",
    port: int | None = None,
    browser: bool = False,
    root_path: str = "",
    host_names: Sequence[str] = (),
) -> None:
    listener = _listen(host, port)
    # Uploads are spooled to the temporary folder, and /tmp is often RAM.
    spool = store.home.cache / "uploads"
    spool.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(spool)
    config = uvicorn.Config(
        _ApiOnFirstUse(_app_with_pages(store, host_names)),
        root_path="/" + root_path.strip("/") if root_path.strip("/") else "",
        log_level="warning",
        # It would hold the token of each sign-in link.
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    address, port = listener.getsockname()[:2]
    link = f"http://{_as_in_a_link(address)}:{port}/?{urlencode({'token': store.home.access_token()})}"
    print(f"Tuneloft is at {link}\nCtrl-C closes it. A job that is at work goes on.", flush=True)
    if address not in ("127.0.0.1", "::1"):
        print("Other machines can reach it, without encryption. An SSH tunnel is safer.", flush=True)
    if browser and _has_desktop():
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
    uvicorn.Server(config).run([listener])


def _as_in_a_link(address: str) -> str:
    if address in EVERY_INTERFACE:
        return "127.0.0.1"
    return f"[{address}]" if ":" in address else address


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TO_TRY) if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate), family=family, backlog=2048)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"Cannot listen on {host}: {error.strerror}. Check --host and --port."
                ) from None
            continue
        if port is None and candidate != DEFAULT_PORT:
            print(f"Port {DEFAULT_PORT} is taken, so this studio uses {candidate}.")
        # Connections inherit this. Without it, each small response waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    raise InputError(
        f"Port {port or DEFAULT_PORT} is taken, perhaps by another studio. Choose one with --port."
    )


def _has_desktop() -> bool:
    """Without one, a text browser would take over the terminal."""
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME")
    return sys.platform != "linux" or any(os.environ.get(name) for name in signs)
