"""The `data` commands. `show` gives a file's rows as examples, and as a model would read them."""

import json
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from ..data.examples.mapper import Example
from ..data.examples.mapping import Mapping
from ..data.examples.previews import read_file, write_document
from ..data.samples import find_sample
from ..data.table import Skip
from ..errors import InputError
from ..recipe import Recipe, parse_recipe
from ..tasks import TaskName
from .output import remark, say

EXAMPLES_SHOWN = 5
SKIPS_SHOWN = 20
CHARACTERS_SHOWN = 500

data = Typer(no_args_is_help=True)


@data.command("show")
def show_data(
    file: Annotated[Path, Argument(metavar="FILE", help="A file, a folder or a zip.")],
    prompt: Annotated[str | None, Option(help="What the user says, as in 'Quote about: {tags}'.")] = None,
    answer: Annotated[str | None, Option(help="What the model should reply, as in '{quote}'.")] = None,
    system: Annotated[str | None, Option(help="Standing instructions.")] = None,
    task: Annotated[TaskName | None, Option(help="From the data by default.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every row, as one JSON document.")] = False,
    train_on: Annotated[Literal["answers", "last_answer", "everything"], Option()] = "answers",
    model: Annotated[str | None, Option(help="A folder or a Hub id: show what reaches this model.")] = None,
    chat_template: Annotated[str | None, Option(help="With --model: a known name or a .jinja file.")] = None,
    max_length: Annotated[int | None, Option(help="With --model: where rows are cut.")] = None,
    thinking: Annotated[bool | None, Option(help="With --model: from the data by default.")] = None,
    trust_remote_code: Annotated[bool | None, Option(help="With --model: run its own code.")] = None,
    image: Annotated[str | None, Option(help="Each row's image, as in '{id}.jpg', or 'none'.")] = None,
    max_image_size: Annotated[int | None, Option(help="With --model: in pixels a side.")] = None,
) -> None:
    """Show the examples that a file gives, and the rows that are skipped."""
    reading = {"system": system, "prompt": prompt, "answer": answer, "task": task, "train_on": train_on}
    reading["image"] = image
    of_model = {
        "chat_template": chat_template,
        "max_length": max_length,
        "max_image_size": max_image_size,
        "thinking": thinking,
        "trust_remote_code": trust_remote_code,
    }
    given = {setting: value for setting, value in of_model.items() if value is not None}
    file = sample.path if (sample := find_sample(str(file))) else file
    if model is not None:
        recipe = parse_recipe({"model": model, "dataset": "FILE", "holdout": 0, **reading, **given})
        _show_with_model(file, recipe, as_json)
    elif given:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} needs a model. Give --model too.")
    elif as_json:
        write_document(file, Mapping.model_validate(reading), sys.stdout, remark)
    else:
        _show_examples(read_file(file, Mapping.model_validate(reading), remark))


@data.command("generate")
def generate_data(
    spec: Annotated[Path, Argument(metavar="SPEC.yaml")],
    out: Annotated[Path | None, Option(help="The JSONL file to write.")] = None,
    trial: Annotated[bool, Option("--try", help="Try five, and estimate the whole.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Ask again for the replies that are kept.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the job and its report as JSON.")] = False,
) -> None:
    """Have a teacher answer prompts, or write questions about documents. Run it again to go on."""
    # Imported late: only this needs the queue.
    from .generating import generate

    generate(spec, out, trial, fresh, as_json)


@data.command("fetch-images")
def fetch_images(
    dataset: Annotated[str, Argument(metavar="DATASET", help="A file, a Hub id or a dataset's id.")],
    allow_private: Annotated[
        bool, Option("--allow-private", help="Also from this machine and private networks.")
    ] = False,
) -> None:
    """Fetch the images at a dataset's web addresses, into its next version."""
    # Imported late: only this needs the queue.
    from ..queue.states import raise_unless_finished
    from ..service import datasets, images
    from .progress import caught_up_store, wait_for

    store = caught_up_store()
    raise_unless_finished(earlier := wait_for(store, datasets.add_dataset(store, dataset)))
    raise_unless_finished(fetched := wait_for(store, images.fetch_images(store, earlier.id, allow_private)))
    if fetched.table:
        remark(fetched.table.notes[-1])
    say(f"Train on them with `dataset: {fetched.id}`.")


def _show_with_model(file: Path, recipe: Recipe, as_json: bool) -> None:
    # Imported late: only this needs the Hub's client.
    from ..data.audit.shown import audit_file

    with audit_file(file, recipe) as audited:
        for note in audited.audit.notes if as_json else audited.audit.other_notes:
            remark(note)
        if as_json:
            audited.write_document(sys.stdout)
            return
        _show_examples(audited.mapper)
        for sequence in islice(audited.rendered(), EXAMPLES_SHOWN):
            say(f"\nRow {sequence['row']:,}, decoded from its tokens", "bold")
            _show_part("text", sequence["text"])
            _show_part("trained", sequence["trained"])
        say("\nFindings" if audited.audit.findings else "\nNo findings: every row reaches the model.", "bold")
        for finding in audited.audit.findings:
            rows = f"{'Row' if finding.count == 1 else 'Rows'} {finding.named_rows}"
            say(f"- {rows}: {finding.text}", "yellow" if finding.level == "warning" else None)


def _show_examples(items: Iterable[Example | Skip]) -> None:
    examples, skipped = 0, 0
    first_skips: list[Skip] = []
    for item in items:
        if isinstance(item, Example):
            examples += 1
            if examples <= EXAMPLES_SHOWN:
                _show_example(item)
        elif (skipped := skipped + 1) <= SKIPS_SHOWN:
            first_skips.append(item)
    for skip in first_skips:
        say(f"Row {skip.row:,} is skipped: {skip.reason}", "yellow")
    say(f"Examples: {examples:,}. Skipped rows: {skipped:,}. --json prints them all.", "bold")


def _show_example(example: Example) -> None:
    say(f"Row {example.row:,}", "bold")
    for part, value in example.data.items():
        if part == "messages":
            for message in value:
                for key, content in message.items():
                    if key != "role" and content:
                        _show_part(message["role"] + ("" if key == "content" else f" ({key})"), content)
        else:
            _show_part(part, value)
    say()


def _show_part(label: str, value: Any) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    cut = text[:CHARACTERS_SHOWN] + (" ..." if len(text) > CHARACTERS_SHOWN else "")
    say(f"  {label}: " + cut.replace("\n", "\n    "))
