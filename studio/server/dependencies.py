"""What routes ask for by annotation."""

from typing import Annotated

from fastapi import Depends, Request

from ..data import limits
from ..store.database import Store

# For the `max_body_size` of a route that takes a file. The rest is the form around it.
MAX_UPLOAD_BYTES = limits.MAX_UPLOAD_BYTES + 2**20


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


TheStore = Annotated[Store, Depends(_store)]
