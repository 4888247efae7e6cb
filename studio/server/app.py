"""Puts the server together."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from importlib.resources import files

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from .. import __version__
from ..jobs.dispatcher import Dispatcher
from ..store.database import Store
from . import api, chat_api, exports_api, machine_api, openai_api, pages, results_api, rewards_api
from .access import AccessControl
from .failures import BodyLimit, Failure, translate_errors
from .streams import Feed


def create_app(store: Store, host_names: Collection[str] = ()) -> FastAPI:
    """`host_names` are those it answers to, besides localhost and addresses."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.feed = Feed(store)
        watching = asyncio.create_task(app.state.feed.watch())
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
    for routes in (api, results_api, rewards_api, exports_api, machine_api, chat_api):
        app.include_router(routes.router, prefix="/api", responses={"4XX": {"model": Failure}})
    app.include_router(openai_api.router)
    app.include_router(pages.router, include_in_schema=False)
    for name in ("static", "vendor"):
        app.mount(f"/{name}", StaticFiles(directory=str(files("tuneloft.web") / name)), name=name)
    app.add_middleware(BodyLimit)
    app.add_middleware(AccessControl, home=store.home, host_names=host_names)
    translate_errors(app)
    return app
