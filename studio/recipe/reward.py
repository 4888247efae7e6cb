"""One entry of a recipe's `rewards` or `graders`, and what it gives an answer."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Reward(BaseModel):
    """A built-in's name is enough. With `code`, the name is that of the function which it defines.

    With a `rubric`, a model is the judge, and the name is yours to choose.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=80)
    weight: float = Field(1.0, ge=-1000, le=1000)
    # For `regex`.
    pattern: str | None = Field(None, max_length=10_000)
    code: str | None = Field(None, max_length=200_000)
    # For `code`: the seconds that it may take over one step's answers. For a judge, over one reply.
    time_limit: float = Field(60, gt=0, le=86_400)
    # For a judge: what it is to look for, an OpenAI-compatible address, and the model's name there.
    rubric: str | None = Field(None, max_length=20_000)
    url: str | None = Field(None, max_length=2000)
    model: str | None = Field(None, max_length=200)
    # For a grader of free text: the least score of a right answer.
    pass_mark: float = 0.5

    @property
    def is_judge(self) -> bool:
        return any(part is not None for part in (self.rubric, self.url, self.model))

    @property
    def is_built_in(self) -> bool:
        return self.code is None and not self.is_judge

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class Score(NamedTuple):
    # None for no opinion.
    value: float | None
    reason: str | None = None
