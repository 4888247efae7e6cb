"""What a model will learn from a dataset, and how pages read it back from a prepared folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel

from ...errors import NotFoundError
from ...tasks import TaskName
from ..records import Records
from ..wording import listed

# Which file a row number refers to.
Source = Literal["dataset", "evaluation", "mix1", "mix2", "mix3", "mix4"]
MIXED: tuple[Source, ...] = get_args(Source)[2:]
FindingKind = Literal[
    "unreadable",
    "unusable",
    "no_image",
    "thumbs_down",
    "refused",
    "control_tokens",
    "lost",
    "cut",
    "long_prompt",
    "altered",
    "tools_left_out",
    "text_left_out",
    "reasoning_dropped",
    "unused_columns",
    "context_reasoning",
    "trailing",
    "overlap",
    "duplicate",
    "split",
]


class Finding(BaseModel):
    kind: FindingKind
    source: Source = "dataset"
    count: int
    title: str
    # What became of these rows, and what to do about it.
    detail: str
    level: Literal["info", "warning"]
    # Recipe changes that would put it right.
    fix: dict[str, Any] | None = None
    # Its first rows and their first few reasons, which outlive the prepared folder. `finding_rows` has all.
    rows: list[int] = []
    reasons: list[str] = []

    @property
    def key(self) -> str:
        """Names this finding in an address and to `finding_rows`."""
        return finding_key(self.kind, self.source)

    @property
    def text(self) -> str:
        return f"{self.title}. {self.explanation}"

    @property
    def explanation(self) -> str:
        return " ".join([*self.reasons, self.detail])

    @property
    def named_rows(self) -> str:
        return listed(self.rows, len(self.rows), self.count)


class Bin(BaseModel):
    """How many sequences have from `start` up to, but not including, `end` tokens before any cut."""

    start: int
    end: int
    count: int


class Audit(BaseModel):
    task: TaskName
    # How the columns were read, in words.
    layout: str
    checksum: str
    # Rows of the dataset, readable or not, and those of them that are in neither token file.
    source_rows: int
    skipped_rows: int
    # Rows of the token files. A long text, or a conversation trained turn by turn, fills several.
    # For DPO these count pairs, each of which is two rows there.
    train_rows: int
    held_out_rows: int
    # In the training file, after cutting.
    tokens: int
    trained_tokens: int
    trained_share: float
    # Where rows are cut: the recipe's maximum length, or the model's context if that is shorter.
    max_length: int
    suggested_max_length: int
    median_length: int
    longest: int
    histogram: list[Bin]
    findings: list[Finding]
    stop_token: str
    stop_token_id: int
    # Every token that ends a trained turn. Some templates end a tool call with one of its own.
    stop_token_ids: list[int]
    # Tokens whose embedding rows must be trained, because the model has never learnt them.
    new_token_ids: list[int]
    vocabulary_size: int
    # None where the template has no thinking mode.
    thinking: bool | None
    notes: list[str]
    # GRPO: rows, of either file, that have no answer for a reward to read.
    rows_without_answers: int = 0
    # The models that wrote rows of the dataset, or of those mixed in.
    teachers: list[str] = []
    # The different images in the token files, the soft tokens of them all, and the most that one has.
    images: int = 0
    image_tokens: int = 0
    most_image_tokens: int = 0
    # How often the training file shows one, and how many of its `tokens` that takes.
    image_uses: int = 0
    image_use_tokens: int = 0

    @property
    def other_notes(self) -> list[str]:
        """Those that no finding says as well."""
        said = tuple(reason for finding in self.findings for reason in finding.reasons)
        return [note for note in self.notes if not note.endswith(said)]


@dataclass(frozen=True)
class FindingRow:
    row: int
    reason: str
    excerpt: str


class Span(BaseModel):
    text: str
    kind: Literal["trained", "untrained", "cut"]
    tokens: int
    # Its mark, if these are the tokens of an image.
    image: str | None = None


class RowView(BaseModel):
    """A source row as the model meets it, decoded from the very ids that are trained."""

    row: int
    use: Literal["train", "held_out", "skipped"]
    reason: str | None = None
    # Usually one; none if the row never reached the tokenizer.
    sequences: list[list[Span]] = []


def finding_key(kind: FindingKind, source: Source) -> str:
    return kind if source == "dataset" else f"{source}_{kind}"


def source_of(key: str) -> Source:
    """Of the finding with this key."""
    return next((source for source in get_args(Source) if key.startswith(f"{source}_")), "dataset")


def source_title(source: Source) -> str:
    if source in MIXED:
        return f"mixed dataset {MIXED.index(source) + 1}"
    return "the evaluation dataset" if source == "evaluation" else "the dataset"


def load_audit(folder: Path) -> Audit:
    return Audit.model_validate_json((folder / "audit.json").read_bytes())


def finding_rows(folder: Path, key: str, offset: int = 0, limit: int = 50) -> list[FindingRow]:
    if key not in {
        finding_key(kind, source) for kind in get_args(FindingKind) for source in get_args(Source)
    }:
        raise NotFoundError(f"The audit has no finding called {key}.")
    page = Records(folder / "findings" / key).page(offset, limit)
    return [FindingRow(number, *record) for number, record in page]


def view_row(folder: Path, number: int, source: Source = "dataset") -> RowView:
    if (record := _views(folder, source).find(number)) is None:
        raise NotFoundError(f"The {source} file has no row {number}.")
    return RowView(row=number, **record)


def view_rows(folder: Path, offset: int = 0, limit: int = 20, source: Source = "dataset") -> list[RowView]:
    """Rows by position, skipped ones among them. The dataset has `Audit.source_rows` in all."""
    return [RowView(row=number, **record) for number, record in _views(folder, source).page(offset, limit)]


def _views(folder: Path, source: Source) -> Records:
    if source not in get_args(Source):
        raise NotFoundError("Rows come from `dataset`, `evaluation`, or `mix1` and so on.")
    return Records(folder / "views" / source)
