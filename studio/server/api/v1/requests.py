"""What the bodies of both kinds of completion share, and how clients differ in sending them."""

from typing import Any, Self

from pydantic import BaseModel, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from ....protocol.chat import MAX_CHOICES
from ....recipe.schema import Name

# Parameters that ask for another kind of answer, and the values with which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "suffix": ("",),
    "best_of": (1,),
}
# These are about billing and records, and change no answer.
_OF_NO_CONSEQUENCE = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
_MOST_NAMED = 10


class StreamOptions(BaseModel):
    include_usage: bool = False


class OpenAIRequest(BaseModel):
    model: Name
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    _ignored: list[str] = PrivateAttr([])

    @model_validator(mode="wrap")
    @classmethod
    def _as_clients_send_it(cls, sent: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(sent, dict):
            return validate(sent)
        values = {name: value for name, value in sent.items() if value is not None}
        for name, harmless in UNSUPPORTED.items():
            if name in values and values[name] not in harmless:
                fix = "Send `tools` and `tool_choice`" if name.startswith("function") else "Leave it out"
                raise ValueError(f"Tuneloft does not support `{name}`. {fix}")
        if isinstance(stop := values.get("stop"), str):
            values["stop"] = [stop] if stop else []
        request = validate(values)
        request._ignored = sorted(values.keys() - {*cls.model_fields, *UNSUPPORTED, *_OF_NO_CONSEQUENCE})
        return request

    @property
    def notes(self) -> list[str]:
        names = ", ".join(f"`{name[:60]}`" for name in self._ignored[:_MOST_NAMED])
        return [f"These settings are not supported, and were ignored: {names}."] if names else []
