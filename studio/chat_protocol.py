"""What passes over the chat worker's socket: one question as a line of JSON, then lines of the reply."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter

from .data.limits import MAX_MESSAGES
from .data.mapping import MappingError, Template

MAX_STOPS = 16
# A constraint also makes pydantic refuse text that is not valid Unicode, which JSON can carry.
StopText = Annotated[str, StringConstraints(min_length=1, max_length=1000)]


class Conversation(BaseModel):
    """Messages, and how to sample the answer to them."""

    model_config = ConfigDict(allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    temperature: float = Field(1.0, ge=0, le=2, description="0 always takes the likeliest token.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0, le=1_000_000, description="0 for no limit.")
    max_tokens: int | None = Field(None, ge=1, description="By default the run's maximum length.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopText] = Field([], max_length=MAX_STOPS)


class Question(Conversation):
    # A finished run's result.
    source: Path
    # False asks the run's model as it was before training.
    tuned: bool


class Piece(BaseModel):
    """`status` says what is being waited for, `note` is for the user to read, and `text` is the answer."""

    kind: Literal["status", "note", "text"]
    text: str


class Done(BaseModel):
    kind: Literal["done"] = "done"
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    seconds: float


class Refusal(BaseModel):
    kind: Literal["error"] = "error"
    text: str
    bad_input: bool = False


Reply = Piece | Done | Refusal
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


def fixed_text(template: str | None) -> str | None:
    """What a recipe's template gave for every row, or None if it was filled from columns."""
    try:
        return Template("system", template, columns=[]).fill({}) if template and template.strip() else None
    except MappingError:
        return None
