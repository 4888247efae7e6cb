"""At a release, `python tests/promises/freeze_surface.py` lists what it offers in `surface/VERSION/`.

A list is never edited afterwards. In it, `name=` is an argument with a default, and `needs` marks what a
caller must give.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import tempfile
import typing
from pathlib import Path

import typer
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

import tuneloft
from tuneloft.cli.program import app
from tuneloft.home import Home
from tuneloft.recipe.schema import Recipe
from tuneloft.server.app import create_app
from tuneloft.store.database import Store

LISTS = Path(__file__).with_name("surface")
# Importing these runs them.
SCRIPTS = ("tuneloft.__main__", "tuneloft.migrations.__main__", "tuneloft.migrations.env")
DUNDERS = "version call enter exit iter len getitem contains"


def is_public(name):
    return not name.startswith("_") or name in [f"__{word}__" for word in DUNDERS.split()]


def fields_of(owner):
    """These have no class attribute, unless they have a default."""
    if dataclasses.is_dataclass(owner):
        return [field.name for field in dataclasses.fields(owner)]
    if inspect.isclass(owner) and issubclass(owner, BaseModel):
        return list(owner.model_fields)
    return list(inspect.get_annotations(owner)) if inspect.isclass(owner) else []


def python():
    beside = [importlib.import_module(f"tuneloft.{name}") for name in ("examples", "migrations", "web")]
    for package in (tuneloft, *beside):
        folder = Path(package.__file__).parent
        for file in folder.rglob("*.py"):
            parts = [package.__name__, *file.relative_to(folder).with_suffix("").parts]
            module = ".".join(parts).removesuffix(".__init__")
            if file.stem == "__main__" or '\nif __name__ == "__main__"' in file.read_text():
                yield f"{module.removesuffix('.__main__')} runs"
            if module not in SCRIPTS and not re.search(r"\._[a-z]|\.versions\.", module):
                yield module
                yield from _module(importlib.import_module(module))


def _module(module):
    for name in {*_defined(ast.parse(Path(module.__file__).read_text())), *getattr(module, "__all__", ())}:
        value, path = getattr(module, name), f"{module.__name__}:{name}"
        yield path + _arguments(value)
        if inspect.isclass(value) and _is_ours(value):
            ours = [ast.parse(inspect.getsource(base)).body[0] for base in value.__mro__ if _is_ours(base)]
            for member in {*fields_of(value), *(name for base in ours for name in _defined(base))}:
                if member != "model_config" and (hasattr(value, member) or member in fields_of(value)):
                    yield f"{path}.{member}{_arguments(getattr(value, member, None))}"


def _defined(scope):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from filter(is_public, [node.name])
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = [
                part for one in getattr(node, "targets", None) or [node.target] for part in ast.walk(one)
            ]
            stored = [one.id for one in targets if isinstance(one, ast.Name) and type(one.ctx) is ast.Store]
            yield from filter(is_public, stored)


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tuneloft")


def _arguments(value):
    if not (_is_ours(value) and (inspect.isclass(value) or inspect.isroutine(value))):
        return ""
    try:
        arguments = inspect.signature(value).parameters.values()
    except ValueError:  # An exception with the built-in constructor.
        return ""
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else None)
        for one in arguments
    ]
    return str(inspect.Signature(bare)).replace("=None", "=")


def commands(command=None, path="tuneloft"):
    command = command or typer.main.get_command(app)
    yield path
    places = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        names = [f"ARGUMENT{places.index(one) + 1}"] if one in places else one.opts + one.secondary_opts
        for name in names:
            yield f"{path} {name}"
            if one not in places:
                yield f"{path} {name} {'alone' if one.is_flag else 'VALUE'}"
            if one.multiple or one.nargs == -1:
                yield f"{path} {name} repeated"
            yield from _keys(f"{path} {name}", one.type_descriptor.annotation)
        if one.required:
            yield f"{path} needs {'|'.join(names)}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def routes():
    with tempfile.TemporaryDirectory() as home:
        server = create_app(Store(Home(Path(home), Path(home) / "jobs")))
    for route in iter_route_contexts(server.routes):
        # A caller never sees what a part of the path is called.
        path = re.sub(r"{\w+", "{", route.path)
        for method in route.methods or ["GET"]:
            yield (line := f"{path} {method}")
            if dependant := getattr(route, "dependant", None):
                yield from _parameters(line, dependant)
            if body := getattr(route, "body_field", None):
                yield from _keys(f"{line} body", body.field_info.annotation)


def _parameters(line, dependant):
    for place in ("query", "header", "cookie"):
        for one in getattr(dependant, f"{place}_params"):
            yield from _key(f"{line} {place}", [one.alias], one.field_info)
    for inner in dependant.dependencies:
        yield from _parameters(line, inner)


def recipe():
    return _keys("recipe", Recipe)


def _keys(path, kind):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{path}={choice}" for choice in typing.get_args(kind))
    elif inspect.isclass(kind) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            alias = field.validation_alias or name
            yield from _key(path, getattr(alias, "choices", [alias]), field)
    else:
        for inner in typing.get_args(kind):
            yield from _keys(path, inner)


def _key(path, names, field):
    for name in names:
        yield f"{path}.{name}"
        yield from _keys(f"{path}.{name}", field.annotation)
    if field.is_required():
        yield f"{path} needs {'|'.join(names)}"


if __name__ == "__main__":
    import unsloth  # noqa: F401 (before transformers)

    lists = {part.__name__: set(part()) for part in (python, commands, routes, recipe)}
    lists["worker"] = {line for line in lists["python"] if line.startswith("tuneloft.worker")}
    lists["python"] -= lists["worker"]
    (folder := LISTS / tuneloft.__version__).mkdir(parents=True)
    for name, lines in lists.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
