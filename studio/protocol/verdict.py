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
    "macro_f1",
    "no_label",
    "valid_json",
    "json_match",
    "call_match",
    "call_name",
    "grade",
    "grader",
    "preferred",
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
    # A share is a mean of rows that score 0 or 1. A ratio runs from 0 to 1 too, and is no such mean.
    unit: Literal["share", "ratio", "points", "number"] = "share"
    lower_is_better: bool = False


MEASURES: dict[MeasureName, Measure] = {
    "loss": Measure("Loss", "Lower is better", (0.01, 0.02), "the loss", "number", True),
    "exact_match": Measure("Exact match", "The same as the expected answer", (0.01, 0), "exact matches"),
    "final_number": Measure(
        "Right final number", "The last number is the expected one", (0.01, 0), "right final numbers"
    ),
    "chrf": Measure(
        "chrF",
        "Overlap with the expected answer, 0 to 100",
        (1, 0),
        "likeness to the reference answers (chrF)",
        "points",
    ),
    "stops": Measure("Stops by itself", "Ends before the length limit", (0.05, 0)),
    "general_loss": Measure(
        "Loss on general text", "A rise is a sign of forgetting", (0.1, 0.05), "", "number", True
    ),
    "preference_accuracy": Measure(
        "Preference accuracy",
        "How often a preferred answer has gained on a rejected one",
        (0.02, 0),
        "preference accuracy",
    ),
    "likelier_chosen": Measure(
        "Chosen answer is the likelier", "By its probability itself, not by its gain", (0.01, 0)
    ),
    "reward": Measure("Reward", "The weighted sum. Higher is better", (1e-6, 0.01), "the reward", "number"),
    "macro_f1": Measure("Macro F1", "Every label counts alike, however rare", (0.01, 0), unit="ratio"),
    "no_label": Measure("No label", "The answer is none of the labels", (0.01, 0), lower_is_better=True),
    "valid_json": Measure("Valid JSON", "Parses as an object or an array", (0.01, 0)),
    "json_match": Measure(
        "JSON match", "Equal as values, whatever the order of keys", (0.01, 0), "JSON matches"
    ),
    "call_match": Measure(
        "Right tool calls", "Name and arguments, wherever a call is due or made", (0.01, 0), "right calls"
    ),
    "call_name": Measure("Right tool", "By its name alone, on the same turns", (0.01, 0)),
    "grade": Measure(
        "Graders' score", "The weighted sum. Higher is better", (1e-6, 0.01), "the graders' score", "number"
    ),
    "grader": Measure("Grader", "A grader's mean score", (1e-6, 0.01), unit="number"),
    "preferred": Measure("Preferred", "Won in both orders of the pair", (0.01, 0)),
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


class LabelScores(BaseModel):
    label: str
    # Rows that expect it, and answers that gave it. A share of nothing is 0.
    expected: int
    given: int
    precision: float
    recall: float
    f1: float


class Confusion(BaseModel):
    """A cell of the confusion matrix. Its rows have this `label`, and their answer has `given` as its own."""

    expected: str
    # None for answers that are no label.
    given: str | None
    rows: int


class LabelReport(BaseModel):
    # Those that were expected or given, in alphabetical order.
    labels: list[LabelScores]
    # The cells that are not empty, the fullest first.
    confusion: list[Confusion]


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
    # Labels.
    accuracy: float | None = None
    macro_f1: float | None = None
    no_label: float | None = None
    labels: LabelReport | None = None
    # JSON. `fields` has a share for each key.
    valid_json: float | None = None
    json_match: float | None = None
    fields: dict[str, float] | None = None
    # Of the turns where a call is due, or this model made one.
    call_match: float | None = None
    call_name: float | None = None
    # The graders' weighted sum, where they decide, and the mean of each.
    grade: float | None = None
    graders: dict[str, float] | None = None

    def figures(self) -> dict[str, float]:
        """Every number, flat: `json_match`, `fields.intent`, `graders.polite`."""
        flat = {name: value for name, value in self if isinstance(value, int | float)}
        for group, shares in (("fields", self.fields), ("graders", self.graders)):
            flat |= {f"{group}.{key}": value for key, value in (shares or {}).items()}
        return flat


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
    # In place of the measure's own title. For `grader`, it is the grader's name.
    called: str = ""
    # The model whose opinion this is, if it is a judge's.
    judge: str = ""

    @property
    def title(self) -> str:
        return (self.called or MEASURES[self.name].title) + " (a model's opinion)" * bool(self.judge)

    @property
    def about(self) -> str:
        return MEASURES[self.name].about + f". Judged by {self.judge}" * bool(self.judge)

    def show(self, value: float) -> str:
        return format(value, {"number": "z.3f", "points": "z.1f"}.get(MEASURES[self.name].unit, "z.1%"))

    @property
    def difference(self) -> str:
        """As in `+62.5% (+51.0% to +71.9%)`."""
        values = (self.tuned - self.base, *(self.interval or ()))
        middle, *ends = (text if text.startswith("-") else f"+{text}" for text in map(self.show, values))
        return f"{middle} ({ends[0]} to {ends[1]})" if ends else middle


class Verdict(BaseModel):
    """It holds none of the user's rows, only the names of labels and fields, so a model card may show it."""

    base: Scores
    tuned: Scores
    conclusion: Conclusion
    # The summary, if there is one, and then the headline with its grounds.
    sentence: str
    comparisons: list[Comparison]
    # The measure that suits the answers, by which they are ordered. "loss" when there are no answers.
    measure: MeasureName
    # Rows whose loss was measured, and the answers that both models gave: with tools, one for each turn.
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
    # How good the model is: "38% of answers are wholly right, up from 0%; `intent` is wrong most often."
    # Empty where answers are not right or wrong.
    summary: str = ""
    # The tuned model's answers that are right, and wrong. The rest are free text, which nothing decided.
    right: int = 0
    wrong: int = 0
    # Every label of the data, if its answers are labels.
    labels: list[str] = []
    # What stands in the base model's place, such as another run or an outside model.
    base_name: str | None = None

    @property
    def grounds(self) -> str:
        """The sentence, for where the summary and the headline already stand."""
        rest = self.sentence.removeprefix(self.summary).lstrip().removeprefix(f"{self.headline}: ")
        return rest[:1].upper() + rest[1:]

    @property
    def headline(self) -> str:
        return (FURTHER_HEADLINES if self.further else HEADLINES)[self.conclusion]

    @property
    def base_title(self) -> str:
        return self.base_name or ("Earlier run" if self.further and not self.since_start else "Base")

    @property
    def tables(self) -> dict[str, list[Comparison]]:
        """By the title of what the tuned model is compared with. The first has decided."""
        earlier = {"Earlier run": self.since_start} if self.since_start else {}
        return earlier | {self.base_title: self.comparisons}


class Call(BaseModel):
    name: str
    arguments: Any


class Answer(BaseModel):
    text: str
    # False when it was cut off at the length limit.
    stopped: bool
    # By `Verdict.measure`.
    score: float
    # Of the reference answer, if the run learnt from one.
    loss: float | None
    # None for free text that no grader decided, and in verdicts from before rows were marked.
    right: bool | None = None
    # Why it is wrong, in a sentence.
    problem: str = ""
    # The label that it gave. None if it is no label, or the answers are not labels.
    label: str | None = None
    # Keys of the JSON, or arguments of the call, that are wrong, missing or not expected.
    wrong_fields: list[str] = []
    # The tool calls that were read from it.
    calls: list[Call] = []
    # Before weighting, None for no opinion. And why, where a grader says.
    graders: dict[str, float | None] = {}
    reasons: dict[str, str] = {}


class AnsweredRow(BaseModel):
    # In the source file.
    row: int
    # The conversation up to the answer.
    messages: list[dict[str, Any]]
    reference: str
    base: Answer
    tuned: Answer
    change: Change
    # Which of the assistant's turns it is, from 1, where every turn is answered.
    turn: int | None = None
    # The expected label.
    label: str | None = None
    # The calls that are due, which may be none, and the tools on offer. None in data without tools.
    calls: list[Call] | None = None
    tools: list[Any] | None = None
    # The source row's cells, where a function of the user's reads them.
    columns: dict[str, Any] = {}
    # By a judge's name, the answer that it chose in both orders.
    preferred: dict[str, Literal["base", "tuned", "tie"]] = {}


def answered_rows(job_folder: Path, offset: int = 0, limit: int = 20) -> list[AnsweredRow]:
    """Regressions first. There are `Verdict.answered` in all."""
    return [AnsweredRow(**record) for _, record in Records(job_folder / ANSWERS).page(offset, limit)]
