"""A model at an OpenAI-compatible address, which an evaluation puts in the base model's place."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel

# In the evaluation's folder: a copy of the run's answers and of their verdict, made when it is queued.
GIVEN_ANSWERS = Path("given", "answers")
GIVEN_VERDICT = Path("given", "verdict.json")


class OutsideModel(BaseModel):
    url: str
    model: str
    # Put before the rows' own system prompt.
    prompt: str = ""

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]
