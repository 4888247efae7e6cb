"""The manual's recipes and commands run, through the real queue with the stand-in worker."""

import shlex
from pathlib import Path

import pytest
import stand_ins
import yaml
from export_tools import llama_cpp_folder
from manual import PAGES, ROOT, blocks
from studio_process import end_workers
from typer.core import TyperCommand

from tuneloft.cli import program
from tuneloft.queue import launcher
from tuneloft.recipe import parse_recipe
from tuneloft.recipe.yaml_files import read_yaml

ROWS = "question,answer,text,category\n" + "".join(f"Twice {n}?,{2 * n},Row {n},even\n" for n in range(40))
# What a fragment of a recipe is added to.
BASE = {"model": "some/model", "dataset": "support.csv"}
# The manual's names for runs that the reader has made.
RUNS = {"RUN", "banking", "first-try", "second-try"}
# These never end, or need a real worker, and have tests of their own. Only their arguments are checked.
NOT_RUN = ("serve", "doctor", "try")


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tuneloft ")]


RECIPES = {f"{page.name}-{n}": text for page in PAGES for n, text in enumerate(blocks(page, "yaml"), 1)}
RECIPES |= {file.name: file.read_text(encoding="utf-8") for file in sorted(ROOT.glob("examples/*.yaml"))}


@pytest.fixture
def tuneloft(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds the files which the manual names, and gives its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TUNELOFT_JOBS", raising=False)
    monkeypatch.setattr(launcher, "WORKER", stand_ins.WORKER)
    monkeypatch.setattr("tuneloft.server.app.serve", lambda *_: None)
    invoke = TyperCommand.invoke
    monkeypatch.setattr(TyperCommand, "invoke", lambda self, ctx: self.name in NOT_RUN or invoke(self, ctx))
    for name in ("support.csv", "test.csv"):
        Path(name).write_text(ROWS)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["tuneloft", *arguments])
        with pytest.raises(SystemExit) as ending:
            program.main()
        out, err = capsys.readouterr()
        assert ending.value.code == 0, f"tuneloft {shlex.join(arguments)}\n{err}"
        return out

    yield run
    end_workers(tmp_path / "home")


def write_recipe(file, text="{}", **changes):
    values = BASE | read_yaml(text)
    if not values["dataset"].startswith("sample:"):
        values["dataset"] = BASE["dataset"]
    # The stand-in takes its script from `system`.
    values |= {"system": '{"judged": true}', **changes}
    Path(file).write_text(yaml.safe_dump(values))
    return file


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(name, tuneloft):
    settings = BASE | read_yaml(RECIPES[name])
    parse_recipe({setting: value for setting, value in settings.items() if setting != "sweep"})

    on_one_device = {"cluster": None, "processes": 1, "parallelism": "auto", "sampler": "auto"}
    assert '"finished"' in tuneloft("train", write_recipe("r.yaml", RECIPES[name], **on_one_device), "--json")


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, tuneloft, monkeypatch):
    words = {word for command in commands(page) for word in command}
    if "gguf" in words:
        monkeypatch.setenv("TUNELOFT_LLAMA_CPP", str(llama_cpp_folder()))
    for name in RUNS & words:
        tuneloft("train", write_recipe("earlier.yaml", name=name))
    write_recipe("recipe.yaml", *blocks(page, "yaml")[:1])

    for command in commands(page):
        tuneloft(*command)
