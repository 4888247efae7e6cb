"""Base against tuned: what the train and evaluate jobs conclude, and how pages read it back."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from .data.records import Records

# In a train or evaluate job's folder.
ANSWERS = Path("verdict", "answers")

MeasureName = Literal[
    "loss",
    "exact_match",
    "final_number",
    "chrf",
    "stops",
    "general_loss",
    "preference_accuracy",
    "likelier_chosen",
    "reward",
]
Change = Literal["better", "worse", "same"]
Conclusion = Literal["better", "worse", "no_clear_difference", "too_few_rows"]

TITLES: dict[MeasureName, str] = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "final_number": "Right final number",
    "chrf": "chrF",
    "stops": "Stops by itself",
    "general_loss": "Loss on general text",
    "preference_accuracy": "Preference accuracy",
    "likelier_chosen": "Chosen answer is the likelier",
    "reward": "Reward",
}
HEADLINES: dict[Conclusion, str] = {
    "better": "Better",
    "worse": "Worse",
    "no_clear_difference": "No clear difference",
    "too_few_rows": "Too few rows to tell",
}


class Scores(BaseModel):
    """One model's figures. None where a measure does not suit the answers, or none were generated."""

    # Of the reference answers, or DPO's chosen ones. GRPO has none.
    loss: float | None = None
    perplexity: float | None = None
    reward: float | None = None
    # Shares, from 0 to 1.
    exact_match: float | None = None
    final_number: float | None = None
    stops: float | None = None
    # Pairs whose chosen answer has gained on the rejected one. The base model ties with itself: one half.
    preference_accuracy: float | None = None
    likelier_chosen: float | None = None
    # From 0 to 100.
    chrf: float | None = None
    general_loss: float | None = None


class Comparison(BaseModel):
    """One measure, on the same rows for both models."""

    name: MeasureName
    rows: int
    base: float
    tuned: float
    # The 95% interval of tuned minus base. None with too few rows.
    interval: tuple[float, float] | None
    # "same" unless the interval leaves out zero and the difference is large enough to matter.
    change: Change

    @property
    def title(self) -> str:
        return TITLES[self.name]

    def show(self, value: float) -> str:
        if self.name in ("loss", "general_loss", "reward"):
            return f"{value:.3f}"
        return f"{value:.1f}" if self.name == "chrf" else f"{value:.1%}"

    @property
    def difference(self) -> str:
        """As in `+62.5% (+51.0% to +71.9%)`."""
        values = (self.tuned - self.base, *(self.interval or ()))
        middle, *ends = ("+" * (value >= 0) + self.show(value + 0.0) for value in values)
        return f"{middle} ({ends[0]} to {ends[1]})" if ends else middle


class Verdict(BaseModel):
    """It holds none of the user's rows, so a model card may show it."""

    base: Scores
    tuned: Scores
    conclusion: Conclusion
    sentence: str
    comparisons: list[Comparison]
    # The measure that suits the answers, by which they are ordered. "loss" when there are no answers.
    measure: MeasureName
    # Rows whose loss was measured, and those of them that both models answered.
    rows: int
    answered: int
    # Why that many were answered.
    coverage: str
    # Such as forgetting, or answers that no longer stop.
    warnings: list[str]
    seconds: float

    @property
    def headline(self) -> str:
        return HEADLINES[self.conclusion]


class Answer(BaseModel):
    text: str
    # False when it was cut off at the length limit.
    stopped: bool
    # By `Verdict.measure`.
    score: float
    # Of the reference answer, if the run learnt from one.
    loss: float | None


class AnsweredRow(BaseModel):
    # In the source file.
    row: int
    # The conversation up to the answer.
    messages: list[dict[str, Any]]
    reference: str
    base: Answer
    tuned: Answer
    change: Change


def answered_rows(job_folder: Path, offset: int = 0, limit: int = 20) -> list[AnsweredRow]:
    """Regressions first, then unchanged rows, then gains. There are `Verdict.answered` in all."""
    return [AnsweredRow(**record) for _, record in Records(job_folder / ANSWERS).page(offset, limit)]
