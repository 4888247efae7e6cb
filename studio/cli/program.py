"""The `tuneloft` command: the list of its subcommands, and those that start the studio and sign in."""

import gc
import sys
from collections import ChainMap, UserDict
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

from .. import __version__
from ..errors import InputError, TuneloftError

# Where each is, and its help. A module is imported only for its own commands, so that all start quickly.
COMMANDS = {
    "serve": ("program:serve", "Start the studio and open it, signed in."),
    "train": ("training:train", "Train a run, or a sweep, to the end; Ctrl-C stops with a checkpoint."),
    "plan": ("planning:plan", "Show the audit, memory, time and advice, without training."),
    "eval": ("evaluating:evaluate", "Score a run and its base on a dataset, with the run's column mapping."),
    "answers": ("evaluating:answers", "Show a run's answers beside the expected ones, wrong rows first."),
    "compare": ("evaluating:compare", "Show the settings that differ between runs, and their verdicts."),
    "metrics": ("evaluating:print_metrics", "Print runs' metrics as CSV."),
    "sweep": ("training:sweep", "See a sweep's remaining runs to their end, and rank them."),
    "export": ("exporting:export", "Check a finished run's files and write them to a folder."),
    "push": ("exporting:push", "Export a run, check it, and upload it to the Hugging Face Hub."),
    "adapters": ("exporting:list_adapters", "List what the finished runs made."),
    "fetch-llama-cpp": (
        "exporting:fetch_llama_cpp",
        "Download the tested build of llama.cpp, for GGUF exports.",
    ),
    "runs": ("training:list_runs", "List the runs, newest first."),
    "show": ("training:show", "Show one run: its state, notes and recipe."),
    "stop": ("training:stop", "Stop a run with a checkpoint."),
    "resume": ("training:resume", "Go on with a stopped or failed run from its checkpoint."),
    "finish": ("training:finish", "Make a stopped run's result from its checkpoint, and train no further."),
    "clone": ("training:clone", "Train a new run with another's recipe and rows."),
    "further": ("training:further", "Train a new run that starts from a finished one's result."),
    "rename": ("training:rename", "Give a run another name."),
    "note": ("training:note", "Replace the notes on a run."),
    "delete": ("training:delete", "Delete a run, with its adapter, checkpoints and exports."),
    "completions": ("grading:show_completions", "Show what a GRPO run wrote in one step, and the scores."),
    "suspects": ("suspects:show_suspects", "List a run's unlikely and conflicting rows, to correct them."),
    "submission": ("machine:show_submission", "Print a cluster run's sbatch script or TrainJob manifest."),
    "hardware": ("machine:show_hardware", "List the devices, their free memory, and the job that has each."),
    "storage": ("machine:show_storage", "List what takes space on the disks."),
    "backup": ("machine:back_up", "Write every run, adapter and dataset to one file."),
    "restore": ("machine:restore", "Add a backup's runs, adapters and datasets to this studio."),
    "salvage": ("machine:salvage", "Copy the adapters and runs out of a damaged database."),
    "doctor": ("machine:doctor", "Show the hardware and versions, and what to fix."),
    "token": ("program:token", "Print the access token."),
    "data": ("examples:data", "Look at datasets, or have a teacher write one."),
    "rewards": ("grading:rewards", "Look at rewards for GRPO."),
}


class _LoadedOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        place, help = self.data[name]
        command, holder = resolve_name(f"{__package__}.{place}"), typer.Typer(rich_markup_mode=None)
        if isinstance(command, typer.Typer):
            holder.add_typer(command, name=name, help=help)
        else:
            holder.command(name, help=help)(command)
        return typer.main.get_group(holder).commands[name]


class _LazyGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        summaries = {name: TyperCommand(name, help=help) for name, (_, help) in COMMANDS.items()}
        self._listing = TyperGroup(commands={**summaries, **self.commands})
        self.commands = ChainMap(self.commands, _LoadedOnUse(COMMANDS))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        self._listing.format_commands(ctx, formatter)


app = typer.Typer(cls=_LazyGroup, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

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


def serve(
    host: Host = "127.0.0.1",
    port: Port = None,
    no_browser: NoBrowser = False,
    root_path: Annotated[str, Option(help="The path prefix that a proxy serves the studio under.")] = "",
    allow_host: Annotated[list[str] | None, Option(help="A host name to answer to. May be repeated.")] = None,
) -> None:
    # All that these imports make stays, so it is never searched for garbage.
    gc.disable()
    from ..server.app import serve
    from ..store.database import Store

    gc.freeze()
    gc.enable()
    serve(Store.from_environment(), host, port, not no_browser, root_path, allow_host or [])


def token(chat: Annotated[bool, Option("--chat", help="Print the key that can only chat.")] = False) -> None:
    from ..home import Home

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
        from ..files import NO_ROOM

        fix = "Free some space." if error.errno in NO_ROOM else "Check that path, and TUNELOFT_HOME."
        _fail(f"{error}. {fix}", 1)


def _fail(message: str, status: int) -> None:
    from .output import printable

    print(printable(message), file=sys.stderr)
    sys.exit(status)
