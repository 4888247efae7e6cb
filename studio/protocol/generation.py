"""What a teacher has written so far, what was dropped, and what the whole will take."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ..units import duration

# Prompts or passages that Try five asks about, and rows that a report shows of a whole job.
TRIED = 5
# In the job's folder.
REPLIES_FILE = "replies.jsonl"
REPORT_FILE = "report.json"

Cause = Literal[
    "unusable",
    "refused",
    "failed",
    "empty",
    "cut_off",
    "malformed",
    "duplicate",
    "dependent",
    "ungraded",
    "low",
    "tie",
]
# Each with what it is called, and what to do about it.
CAUSES: dict[Cause, tuple[str, str]] = {
    "unusable": ("unusable in the source", "Correct those rows, or give a prompt template."),
    "refused": ("refused by the teacher", "They may be too long for it."),
    "failed": ("left without a reply", "Going on asks for these again, and for no others."),
    "empty": ("empty", ""),
    "cut_off": ("cut off", "Raise max_tokens, the tokens for each reply."),
    "malformed": ("malformed", "Make the prompt plainer, or choose a stronger teacher."),
    "duplicate": ("repeating an earlier one", ""),
    "dependent": ("not clear without the passage", ""),
    "ungraded": ("without a score", "The graders had no opinion of these. The log may say why."),
    "low": ("below the lowest score", ""),
    "tie": ("without a better and a worse answer", "Take more samples, or graders that give part marks."),
}


class Dropped(BaseModel):
    cause: Cause
    count: int = 0
    # The first of them: its number in the source, and why or what the teacher wrote.
    row: int
    example: str

    @property
    def title(self) -> str:
        return f"{self.count:,} {CAUSES[self.cause][0]}"

    @property
    def advice(self) -> str:
        return CAUSES[self.cause][1]


class Estimate(BaseModel):
    """Of the whole job, within its caps."""

    rows: int
    prompt_tokens: int
    completion_tokens: int
    # If the teacher keeps its speed with every request at once, and if it is no faster than in the trial.
    seconds: float
    seconds_at_most: float

    @property
    def sentence(self) -> str:
        span = " to ".join(dict.fromkeys(map(duration, (self.seconds, self.seconds_at_most))))
        return (
            f"The whole will give about {self.rows:,} rows in {span}, for about {self.prompt_tokens:,} "
            f"tokens sent and {self.completion_tokens:,} written."
        )


class GenerationReport(BaseModel):
    teacher: str
    # Prompts or passages: all that there are to ask about, and those that are done.
    total: int
    done: int = 0
    rows: int = 0
    dropped: list[Dropped] = []
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The teacher gave no counts, so they are reckoned from the characters.
    tokens_are_guessed: bool = False
    # Replies that were there already, and were not asked for again.
    reused: int = 0
    seconds_left: float | None = None
    # The cap that ended it early.
    capped_by: Literal["max_rows", "max_total_tokens"] | None = None
    # As they are in the file: all of a trial's, and otherwise the first few.
    first_rows: list[dict[str, Any]] = []
    # After a trial.
    estimate: Estimate | None = None
    # After the whole: `content_ids.id_of_file` of its rows.
    file_id: str | None = None

    @property
    def sentence(self) -> str:
        tokens = f"{'about ' * self.tokens_are_guessed}{self.prompt_tokens + self.completion_tokens:,}"
        said = [f"{self.teacher} wrote {self.rows:,} row{'s' * (self.rows != 1)}, for {tokens} tokens."]
        if self.dropped:
            said.append(f"Dropped: {', '.join(one.title for one in self.dropped)}.")
        if self.capped_by:
            said.append(f"It stopped at {self.capped_by}, after {self.done:,} of {self.total:,}.")
        if self.reused:
            said.append(f"Replies from before, which were not asked for again: {self.reused:,}.")
        return " ".join(said)


def rows_file(result: Path) -> Path:
    return result / "rows.jsonl"


def table_in(result: Path) -> Path:
    return result / "table"


def key_name(job_id: str, origin: str) -> str:
    """What the home keeps a key under, for one job at one address."""
    return f"{job_id} {origin}"
