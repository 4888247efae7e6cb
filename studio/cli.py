"""The `tuneloft` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

import errno
import gc
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from . import __version__
from .errors import InputError, TuneloftError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
data = typer.Typer(no_args_is_help=True, help="Look at datasets.")
app.add_typer(data, name="data")
rewards = typer.Typer(no_args_is_help=True, help="Look at rewards for GRPO.")
app.add_typer(rewards, name="rewards")

AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
RecipeFile = Annotated[Path, Argument(metavar="RECIPE.yaml", help="What to train, and on what.")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's id or name.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="SETTING=VALUE", help="Change a recipe setting. May be repeated."),
]
RunNames = Annotated[list[str], Argument(metavar="RUN...", help="Runs' ids or names.")]
Format = Literal["adapter", "merged", "gguf"]
Quantisation = Annotated[
    Literal["f16", "Q8_0", "Q4_K_M"] | None, Option(case_sensitive=False, help="For GGUF. Q8_0 by default.")
]
Step = Annotated[int | None, Option(min=0, max=2**53, help="Use the checkpoint kept at this step.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int | None, Option(min=0, max=65535, help="By default 8642, or the next that is free.")]
NoBrowser = Annotated[bool, Option("--no-browser", help="Only print the link.")]


@app.callback(invoke_without_command=True)
def studio(
    context: typer.Context,
    host: Host = "127.0.0.1",
    port: Port = None,
    no_browser: NoBrowser = False,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """A local web studio for fine-tuning language models. Without a command, it starts and opens."""
    if version:
        print(f"tuneloft {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        serve(host, port, no_browser)


@app.command()
def serve(
    host: Host = "127.0.0.1",
    port: Port = None,
    no_browser: NoBrowser = False,
    root_path: Annotated[str, Option(help="The path prefix that a proxy serves the studio under.")] = "",
    allow_host: Annotated[list[str] | None, Option(help="A host name to answer to. May be repeated.")] = None,
) -> None:
    """Start the studio and open it, signed in."""
    from .server.serving import serve
    from .store.database import Store

    serve(Store.from_environment(), host, port, not no_browser, root_path, allow_host or [])


@app.command()
def train(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Train a run, or a sweep, to the end; Ctrl-C stops with a checkpoint."""
    from .terminal import training

    training.train(recipe, as_json)


@app.command()
def plan(
    recipe: RecipeFile,
    card: Annotated[str | None, Option(help="Plan for another card, such as t4, rtx-4090 or h100.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the audit, memory, time and advice, without training."""
    from .terminal import planning

    planning.plan(recipe, card, as_json)


@app.command("eval")
def evaluate(
    run: RunName,
    dataset: Annotated[str, Option(metavar="FILE", help="A file, a Hub id or a dataset's id.")],
    answers: Annotated[
        int | None, Option(min=0, max=2**53, help="Rows to answer: all by default, 0 for loss alone.")
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Score a run and its base on a dataset, with the run's column mapping."""
    from .terminal import judging

    judging.evaluate(run, dataset, answers, step, as_json)


@app.command()
def compare(runs: RunNames, as_json: AsJson = False) -> None:
    """Show the settings that differ between runs, and their verdicts."""
    from .terminal import judging

    judging.compare(runs, as_json)


@app.command()
def metrics(runs: RunNames) -> None:
    """Print runs' metrics as CSV."""
    from .terminal import judging

    judging.print_metrics(runs)


@app.command()
def sweep(
    id: Annotated[str, Argument(metavar="SWEEP", help="A sweep's id.")], as_json: AsJson = False
) -> None:
    """See a sweep's remaining runs to their end, and rank them."""
    from .terminal import sweeping

    sweeping.follow(id, as_json)


@app.command()
def export(
    run: RunName,
    format: Annotated[Format, Option(help="The adapter alone, a whole model, or one file for llama.cpp.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    quantisation: Quantisation = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Check a finished run's files and write them to a folder."""
    from .terminal import exporting

    exporting.export(run, format, quantisation, step, out, as_json)


@app.command()
def push(
    run: RunName,
    repo: Annotated[str, Argument(metavar="REPO", help="On the Hub, as in your-name/my-model.")],
    format: Annotated[Format | None, Option(help="The adapter by default, if the run has one.")] = None,
    quantisation: Quantisation = None,
    step: Step = None,
    public: Annotated[bool, Option("--public", help="Let anyone see a new repository.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a run, check it, and upload it to the Hugging Face Hub."""
    from .terminal import exporting

    exporting.push(run, repo, format, quantisation, step, public, as_json)


@app.command()
def adapters(as_json: AsJson = False) -> None:
    """List what the finished runs made."""
    from .terminal import exporting

    exporting.list_adapters(as_json)


@app.command()
def fetch_llama_cpp(as_json: AsJson = False) -> None:
    """Download the tested build of llama.cpp, for GGUF exports."""
    from .terminal import exporting

    exporting.fetch_llama_cpp(as_json)


@app.command()
def runs(as_json: AsJson = False) -> None:
    """List the runs, newest first."""
    from .terminal import managing

    managing.list_runs(as_json)


@app.command()
def show(run: RunName, as_json: AsJson = False) -> None:
    """Show one run: its state, notes and recipe."""
    from .terminal import managing

    managing.show(run, as_json)


@app.command()
def stop(run: RunName, as_json: AsJson = False) -> None:
    """Stop a run with a checkpoint."""
    from .terminal import managing

    managing.stop(run, as_json)


@app.command()
def resume(run: RunName, as_json: AsJson = False) -> None:
    """Go on with a stopped or failed run from its checkpoint."""
    from .terminal import training

    training.resume(run, as_json)


@app.command()
def clone(run: RunName, changes: Changes = None, as_json: AsJson = False) -> None:
    """Train a new run with another's recipe and rows."""
    from .terminal import training

    training.clone(run, changes or [], as_json)


@app.command()
def further(run: RunName, changes: Changes = None, as_json: AsJson = False) -> None:
    """Train a new run that starts from a finished one's result."""
    from .terminal import training

    training.further(run, changes or [], as_json)


@app.command()
def delete(run: RunName) -> None:
    """Delete a run, with its adapter, checkpoints and exports."""
    from .terminal import managing

    managing.delete(run)


@data.command("show")
def show_data(
    file: Annotated[Path, Argument(metavar="FILE")],
    prompt: Annotated[str | None, Option(help="What the user says, as in 'Quote about: {tags}'.")] = None,
    answer: Annotated[str | None, Option(help="What the model should reply, as in '{quote}'.")] = None,
    system: Annotated[str | None, Option(help="Standing instructions.")] = None,
    task: Annotated[
        Literal["sft", "text", "dpo", "grpo"] | None, Option(help="From the data by default.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every row, as one JSON document.")] = False,
) -> None:
    """Show the examples that a file gives, and the rows that are skipped."""
    from .data.mapping import Mapping
    from .terminal import examples

    examples.show(file, Mapping(system=system, prompt=prompt, answer=answer, task=task), as_json)


@rewards.command("list")
def list_rewards(as_json: AsJson = False) -> None:
    """List the built-in rewards."""
    from .terminal import rewarding

    rewarding.list_rewards(as_json)


@rewards.command("try")
def try_rewards(
    recipe: RecipeFile,
    text: Annotated[list[str] | None, Option(help="An answer to score. May be repeated.")] = None,
    example: Annotated[int, Option(min=1, max=2**53, help="Which usable row is answered.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Score typed answers, or without any the model's own, with a recipe's rewards."""
    from .terminal import rewarding

    rewarding.try_rewards(recipe, text or [], example - 1, as_json)


@app.command()
def completions(
    run: RunName,
    step: Annotated[int | None, Option(help="The newest by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a GRPO run wrote in one step, and the scores."""
    from .terminal import rewarding

    rewarding.show_completions(run, step, as_json)


@app.command()
def submission(run: RunName, as_json: AsJson = False) -> None:
    """Print a cluster run's sbatch script or TrainJob manifest."""
    from .terminal import machine

    machine.show_submission(run, as_json)


@app.command()
def hardware(as_json: AsJson = False) -> None:
    """List the devices, their free memory, and the job that has each."""
    from .terminal import machine

    machine.show_hardware(as_json)


@app.command()
def storage(
    free: Annotated[str | None, Option(metavar="KEY", help="Delete the item with this key first.")] = None,
    as_json: AsJson = False,
) -> None:
    """List what takes space on the disks."""
    from .terminal import machine

    machine.show_storage(free, as_json)


@app.command()
def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="A new file, or an earlier backup to replace.")],
    weights: Annotated[bool, Option("--weights", help="Include fully tuned models.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write every run, adapter and dataset to one file."""
    from .terminal import machine

    machine.back_up(file, weights, as_json)


@app.command()
def restore(
    file: Annotated[Path, Argument(metavar="FILE", help="A backup.")], as_json: AsJson = False
) -> None:
    """Add a backup's runs, adapters and datasets to this studio."""
    from .terminal import machine

    machine.restore(file, as_json)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show the hardware and versions, and what to fix."""
    from .terminal import diagnosis

    diagnosis.doctor(as_json)


@app.command()
def token(chat: Annotated[bool, Option("--chat", help="Print the key that can only chat.")] = False) -> None:
    """Print the access token."""
    from .settings import Home

    home = Home.from_environment()
    print(home.chat_key() if chat else home.access_token())


def main() -> None:
    # Imports make objects that all stay. Searching them for garbage every 700 slows each start.
    gc.set_threshold(50_000)
    try:
        app(prog_name="tuneloft")
    except TuneloftError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        fix = "Free some space." if error.errno == errno.ENOSPC else "Check that path, and TUNELOFT_HOME."
        _fail(f"{error}. {fix}", 1)


def _fail(message: str, status: int) -> None:
    from .terminal.output import printable

    print(printable(message), file=sys.stderr)
    sys.exit(status)
