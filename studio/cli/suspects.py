"""`suspects`: the rows of a run's data that are worth a second look."""

from typing import Annotated

from typer import Option

from ..protocol.suspects import GivenAnswer
from ..service.suspects import suspects_of
from .options import AsJson, RunName
from .output import print_json, print_table, say
from .progress import caught_up_store

Limit = Annotated[int, Option(min=1, help="Most entries in each table. --json gives all.")]


def show_suspects(run: RunName, limit: Limit = 20, as_json: AsJson = False) -> None:
    found = suspects_of(caught_up_store(), run)
    if as_json:
        print_json(found)
        return
    say(found.sentence, "bold")
    say(found.coverage)
    if found.unlikely:
        say(f"\nThe least likely rows. The typical loss is {found.typical_loss:.3f}.", "bold")
        rows = [
            (str(one.row), f"{one.loss:.3f}", one.prompt, one.before + one.token + one.after)
            for one in found.unlikely[:limit]
        ]
        print_table(("Row", "Loss", "Prompt", "Answer"), rows)
    if found.conflicts:
        say("\nPrompts whose answers conflict.", "bold")
        answers = [
            ("" if place else conflict.prompt, _marked(answer), _rows(answer))
            for conflict in found.conflicts[:limit]
            for place, answer in enumerate(conflict.answers)
        ]
        print_table(("Prompt", "Answer", "Rows"), answers)
    if max(len(found.unlikely), len(found.conflicts)) > limit:
        say(f"Each table stops at {limit:,}. Raise --limit for more.")


def _marked(answer: GivenAnswer) -> str:
    return answer.text + {None: "", True: " (thumbs up)", False: " (thumbs down)"}[answer.good]


def _rows(answer: GivenAnswer) -> str:
    more = answer.count - len(answer.rows)
    return ", ".join(map(str, answer.rows)) + (f" and {more:,} more" if more else "")
