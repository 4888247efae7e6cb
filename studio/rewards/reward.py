"""One entry of a recipe's `rewards`."""

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Reward(BaseModel):
    """A built-in's name is enough. With `code`, the name is that of the function which it defines."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=80)
    weight: float = Field(1.0, ge=-1000, le=1000)
    # For `regex`.
    pattern: str | None = Field(None, max_length=10_000)
    code: str | None = Field(None, max_length=200_000)

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value
