"""One entry of a recipe's `mix`."""

from pydantic import BaseModel, ConfigDict, Field

MOST_MIXED = 4


class MixedDataset(BaseModel):
    """Its templates are its own: the recipe's are written for the main dataset's columns."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    dataset: str = Field(min_length=1, max_length=4096, description="A file, a Hub id or a dataset's id.")
    share: float = Field(gt=0, lt=1, description="Its part of the training rows, as in 0.2.")
    dataset_config: str | None = Field(None, max_length=4096)
    dataset_split: str | None = Field(None, max_length=4096)
    system: str | None = Field(None, max_length=1_000_000)
    prompt: str | None = Field(None, max_length=1_000_000)
    answer: str | None = Field(None, max_length=1_000_000)
    image: str | None = Field(None, max_length=1_000_000)
