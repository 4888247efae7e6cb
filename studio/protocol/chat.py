"""What passes over the chat worker's socket: one question as a line of JSON, then lines of the reply."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, field_validator

from ..data.examples.mapping import MappingError, Template
from ..data.examples.messages import BadRow, read_messages
from ..data.limits import MAX_MESSAGES
from ..data.table import is_too_deep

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

    @field_validator("messages")
    @classmethod
    def _can_be_read(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Here, so that a mistake is refused before any model is loaded."""
        if is_too_deep(messages):
            raise ValueError("The messages are nested too deeply. Give each a role and its content")
        try:
            json.dumps(messages, ensure_ascii=False).encode()
            turns = read_messages(messages)
        except UnicodeEncodeError:
            raise ValueError("The text holds half of a surrogate pair. Send valid Unicode") from None
        except BadRow as mistake:
            raise ValueError(str(mistake).removesuffix(".")) from None
        if not any(turn["role"] != "system" for turn in turns):
            raise ValueError("There is nothing to answer. Add a message with the role user")
        return messages

    @property
    def has_system_message(self) -> bool:
        """An empty one counts: it asks for none."""
        first = read_messages(self.messages[:1])
        return not first or first[0]["role"] == "system"


class Question(Conversation):
    # A finished run's result.
    source: Path
    # False asks the run's model as it was before training.
    tuned: bool


class Chunk(BaseModel):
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


Reply = Chunk | Done | Refusal
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


def fixed_text(template: str | None) -> str | None:
    """What a recipe's template gave for every row, or None if it was filled from columns."""
    try:
        return Template("system", template, columns=[]).fill({}) if template and template.strip() else None
    except MappingError:
        return None
