"""What routes ask for by annotation."""

from typing import Annotated, Any

from fastapi import Body, Depends, Header, Query, Request
from pydantic import BaseModel, BeforeValidator, Field

from ..data import limits
from ..recipe import Recipe
from ..store.database import Store

# Of a request that holds a file. The rest is the form around it.
MAX_UPLOAD_BYTES = limits.MAX_UPLOAD_BYTES + 2**20


def described_as(model: type[BaseModel]) -> BeforeValidator:
    """The spec shows the model, and the route gets the values as they were sent."""
    return BeforeValidator(lambda values: values, json_schema_input_type=model)


# Parsed by `parse_recipe`, so that mistakes are explained as they are for a YAML file.
RecipeValues = Annotated[dict[str, Any], described_as(Recipe)]
RecipeBody = Annotated[RecipeValues, Body()]
Changes = Annotated[dict[str, Any] | None, Body(description="Recipe fields to change.")]
StartKey = Annotated[str | None, Header(alias="Idempotency-Key", max_length=200)]
LARGEST = 2**53
EventId = Annotated[int | None, Header(alias="Last-Event-ID", ge=0, le=LARGEST)]
Count = Annotated[int, Query(ge=0, le=LARGEST)]
Step = Annotated[int, Field(ge=0, le=LARGEST, description="The step of a kept checkpoint.")]


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


TheStore = Annotated[Store, Depends(_store)]
