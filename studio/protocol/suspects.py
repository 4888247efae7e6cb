"""Rows of the data that are worth a second look, as a train job leaves them."""

from pathlib import Path

from pydantic import BaseModel

# In a train job's folder. Backups keep all that is beside the verdict's answers.
SUSPECTS = Path("verdict", "suspects.json")


class UnlikelyRow(BaseModel):
    # In the source file.
    row: int
    # The mean over its trained tokens, under the tuned model.
    loss: float
    # Far above the typical loss, with a token that the model would not have written.
    stands_out: bool
    # Excerpts. The answer is in three parts: its least likely token, and what stands on either side.
    prompt: str
    before: str
    token: str
    after: str
    token_probability: float


class GivenAnswer(BaseModel):
    text: str
    # For rows with thumbs: false for a thumbs-down.
    good: bool | None = None
    # How many rows give it, and the first of them.
    count: int
    rows: list[int]


class Conflict(BaseModel):
    """Rows that ask the same, whatever the case or spacing, and teach different things."""

    prompt: str
    # How many different answers there are, and the commonest of them.
    count: int
    answers: list[GivenAnswer]


class Suspects(BaseModel):
    # Training rows that could be scored, and those that were.
    rows: int
    scored: int
    # Says so, and why no more were.
    coverage: str
    # The median of those scored.
    typical_loss: float | None
    # How many of them stand out, and the least likely tenth, worst first.
    standing_out: int
    unlikely: list[UnlikelyRow]
    # Among all rows, held-out ones too: how many prompts conflict, and those with the most rows.
    conflicting: int
    conflicts: list[Conflict]
    seconds: float

    @property
    def sentence(self) -> str:
        rows = f"{self.standing_out:,} of {self.scored:,} training row{'s' * (self.scored != 1)}"
        unlikely = f"The model still finds {rows} very unlikely" if self.scored else "No rows were scored"
        prompts = "prompt has" if self.conflicting < 2 else "prompts have"
        count = f"{self.conflicting:,}" if self.conflicting else "no"
        return f"{unlikely}, and {count} {prompts} answers that conflict."
