"""Base against tuned: what the train and evaluate jobs conclude, and how pages read it back."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ..data.records import Records

# In a train or evaluate job's folder.
ANSWERS = Path("verdict", "answers")
# With fewer, a difference has no interval and cannot decide.
FEWEST_ROWS = 10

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


class Measure(NamedTuple):
    title: str
    about: str
    # The least difference that matters: an amount, and a share of the base's figure. Without it, a change
    # that is tiny but has the same sign on every row would count.
    least: tuple[float, float]
    # In a verdict's sentence, for those that can decide one.
    phrase: str = ""


MEASURES: dict[MeasureName, Measure] = {
    "loss": Measure("Loss", "Lower is better", (0.01, 0.02), "the loss"),
    "exact_match": Measure("Exact match", "The same as the expected answer", (0.01, 0), "exact matches"),
    "final_number": Measure(
        "Right final number", "The last number is the expected one", (0.01, 0), "right final numbers"
    ),
    "chrf": Measure(
        "chrF",
        "Overlap with the expected answer, 0 to 100",
        (1, 0),
        "likeness to the reference answers (chrF)",
    ),
    "stops": Measure("Stops by itself", "Ends before the length limit", (0.05, 0)),
    "general_loss": Measure("Loss on general text", "A rise is a sign of forgetting", (0.1, 0.05)),
    "preference_accuracy": Measure(
        "Preference accuracy",
        "The chosen answer has gained on the rejected one",
        (0.02, 0),
        "preference accuracy",
    ),
    "likelier_chosen": Measure(
        "Chosen answer is the likelier", "By its probability itself, not by its gain", (0.01, 0)
    ),
    "reward": Measure("Reward", "The weighted sum. Higher is better", (1e-6, 0.01), "the reward"),
}
HEADLINES: dict[Conclusion, str] = {
    "better": "Better",
    "worse": "Worse",
    "no_clear_difference": "No clear difference",
    "too_few_rows": "Too few rows to tell",
}
FURTHER_HEADLINES: dict[Conclusion, str] = HEADLINES | {
    "better": "Better than the run it started from",
    "worse": "Worse than the run it started from",
    "no_clear_difference": "No clear difference from the run it started from",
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
        return MEASURES[self.name].title

    @property
    def about(self) -> str:
        return MEASURES[self.name].about

    def show(self, value: float) -> str:
        if self.name in ("loss", "general_loss", "reward"):
            return f"{value:z.3f}"
        return f"{value:z.1f}" if self.name == "chrf" else f"{value:z.1%}"

    @property
    def difference(self) -> str:
        """As in `+62.5% (+51.0% to +71.9%)`."""
        values = (self.tuned - self.base, *(self.interval or ()))
        middle, *ends = (text if text.startswith("-") else f"+{text}" for text in map(self.show, values))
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
    # The run was trained further, and the conclusion is about the run that it started from.
    further: bool = False
    # Against that run. Empty where that run is itself the `base`.
    since_start: list[Comparison] = []

    @property
    def headline(self) -> str:
        return (FURTHER_HEADLINES if self.further else HEADLINES)[self.conclusion]

    @property
    def base_title(self) -> str:
        return "Earlier run" if self.further and not self.since_start else "Base"

    @property
    def tables(self) -> dict[str, list[Comparison]]:
        """By the title of what the tuned model is compared with. The first has decided."""
        earlier = {"Earlier run": self.since_start} if self.since_start else {}
        return earlier | {self.base_title: self.comparisons}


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
