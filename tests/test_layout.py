"""Each thing has one place and one name, and the released names are only for others' programs."""

import ast
import contextlib
import re
import symtable
from collections import defaultdict
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tuneloft._moved.table import MOVED

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "studio"
FORWARDING_MODULES = {old.partition(":")[0] for old in MOVED}
OLD_MEMBERS = {old.rpartition(".")[2] for old in MOVED if "." in old.partition(":")[2]}
# These keep the released names, or test them.
MAY_USE_OLD_NAMES = [PACKAGE / "_moved", PACKAGE / "__init__.py", ROOT / "tests/promises", Path(__file__)]


def own_files(*folders):
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    assert files
    return [file for file in files if not any(map(file.is_relative_to, MAY_USE_OLD_NAMES))]


@cache
def names_in(module):
    """None if no file holds that module. Read from the source, since an import would find old names too."""
    path = PACKAGE.joinpath(*module.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        if file.exists():
            symbols = symtable.symtable(file.read_text(), file.name, "exec").get_symbols()
            return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return None


def is_old(dotted):
    package, *parts = dotted.split(".")
    module = ""
    for part in parts if package == "tuneloft" else ():
        inner = f"{module}.{part}".lstrip(".")
        if inner == "_moved":
            return True
        if names_in(inner) is None:
            is_forwarded = bool({module, inner} & FORWARDING_MODULES) and not part.startswith("__")
            return is_forwarded and part not in names_in(module)
        module = inner
    return False


def old_names_in(source, package=None):
    nodes, imported, used, found = list(ast.walk(ast.parse(source))), defaultdict(set), set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_from = isinstance(node, ast.ImportFrom)
            prefix = resolve_name("." * node.level + (node.module or ""), package) + "." if is_from else ""
            for alias in node.names:
                imported[alias.asname or alias.name].add(prefix + alias.name)
                used.add(prefix + alias.name)

    def spelt_out(owner, name):
        first, dot, rest = f"{ast.unparse(owner)}.{name}".partition(".")
        return {start + dot + rest for start in imported.get(first, [first])}

    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name):
                used |= spelt_out(owner, name)
                found |= {name} & OLD_MEMBERS
            case ast.Call(func=ast.Attribute(attr="setattr"), args=[owner, ast.Constant(value=name), *_]):
                used |= spelt_out(owner, name)
            case ast.Constant(value=str(text)) if "tuneloft" in text:
                used |= set(re.findall(r"\btuneloft(?:\.\w+)+", text.replace(":", ".")))
                # It may be a script for another process.
                with contextlib.suppress(SyntaxError, ValueError):
                    found |= old_names_in(text) if "import " in text else set()
    return found | set(filter(is_old, used))


@pytest.mark.parametrize("folder", ["studio", "tests", "benchmarks", "docs", "migrations"])
def test_the_project_uses_no_old_name(folder):
    found = {}
    for file in own_files(folder):
        package = ".".join(["tuneloft", *file.relative_to(ROOT).parent.parts]).replace(".studio", "", 1)
        if names := old_names_in(file.read_text(), package):
            found[str(file.relative_to(ROOT))] = names

    assert found == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import tuneloft.worker.training", {"tuneloft.worker.training"}),
        ("from ..job_folder import JobFolder", {"tuneloft.job_folder.JobFolder"}),
        ("from tuneloft.store.tables import Evaluation, Scoring", {"tuneloft.store.tables.Scoring"}),
        ("from tuneloft import models; models.find_model", {"tuneloft.models.find_model"}),
        ("from tuneloft import cli; monkeypatch.setattr(cli, 'main', None)", {"tuneloft.cli.main"}),
        ("run(['-m', 'tuneloft.worker.self_test'])", {"tuneloft.worker.self_test"}),
        ("script = 'from tuneloft import doctor'", {"tuneloft.doctor"}),
        ("from .._moved import events", {"tuneloft._moved.events"}),
        ("folder.emit('stopped')", {"emit"}),
        ("from tuneloft.recipe import Recipe, presets; Recipe.model_fields", set()),
    ],
)
def test_an_old_name_would_be_noticed(source, expected):
    assert old_names_in(source, "tuneloft.worker") == expected


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for file in own_files("studio"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(file.relative_to(PACKAGE)))

    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_only_the_entry_point_and_reporting_lie_loose_in_the_worker():
    assert {file.stem for file in (PACKAGE / "worker").glob("*.py")} == {"__init__", "__main__", "reporting"}
