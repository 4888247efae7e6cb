"""A program written against a release keeps working: all that `surface/` lists is still offered."""

import importlib
import inspect
import re
import subprocess
import sys
from inspect import Parameter

import freeze_surface
import pytest
from freeze_surface import LISTS, fields_of
from worker_jobs import in_process

BY_PLACE = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
THE_REST = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# What `python -m` does before it runs a module.
FIND_CODE = "import runpy, sys; runpy._get_module_details(sys.argv[1])"


def frozen(part):
    lists = [file.read_text().splitlines() for file in LISTS.glob(f"*/{part}.txt")]
    assert lists
    return lists


def python_breaks(lines):
    found = []
    for line in lines:
        try:
            problems = list(_problems(line))
        except Exception as error:
            problems = [f"{type(error).__name__}: {error}"]
        found += [f"{line}: {problem}" for problem in problems]
    return found


def _problems(line):
    if line.endswith(" runs"):
        done = subprocess.run(
            [sys.executable, "-c", FIND_CODE, line.split()[0]], capture_output=True, text=True
        )
        yield from done.stderr.splitlines()[-1:] if done.returncode else ()
        return
    module, path, arguments = re.fullmatch(r"([\w.]+):?([\w.]*)(\(.*\))?", line).groups()
    value = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        if not hasattr(value, name):
            yield from () if name in fields_of(value) else [f"{name} is gone"]
            return
        value = getattr(value, name)
    if arguments:
        old = eval(f"lambda {arguments[1:-1].replace('=', '=None')}: None")
        yield from _binding_problems(inspect.signature(old).parameters, inspect.signature(value).parameters)


def _binding_problems(old, new):
    places = [one for one in new.values() if one.kind in BY_PLACE]
    matched = set()
    for place, was in enumerate(old.values()):
        now = new.get(was.name)
        if was.kind is Parameter.POSITIONAL_ONLY:
            now = places[place] if place < len(places) else None
        if was.kind in THE_REST:
            if all(one.kind != was.kind for one in new.values()):
                yield f"{was} is gone"
            elif was.kind is Parameter.VAR_POSITIONAL and len(places) > place:
                yield f"{places[place].name} takes the first of {was}"
        elif now is None or (was.kind in BY_NAME and now.kind not in BY_NAME):
            yield f"the argument {was.name} is gone"
        else:
            matched.add(now.name)
            if was.kind in BY_PLACE and [one.name for one in places[place : place + 1]] != [now.name]:
                yield f"{was.name} is no longer argument {place + 1}"
            if was.default is not was.empty and now.default is now.empty:
                yield f"{was.name} has lost its default"
    for now in new.values():
        if now.name not in matched and now.default is now.empty and now.kind not in THE_REST:
            yield f"{now.name} is new and has no default"


def listed_breaks(old, new):
    """More may be offered than before, and less may be needed."""
    old, new = set(old), set(new)
    found = [f"{line}: gone" for line in old - new if " needs " not in line]
    for line in new - old:
        owner, _, spellings = line.partition(" needs ")
        needed = [one.partition(" needs ")[2] for one in old if one.startswith(f"{owner} needs ")]
        existed = re.sub(r" (body|query|header|cookie)$", "", owner) in old
        if spellings and existed and not any({*one.split("|")} <= {*spellings.split("|")} for one in needed):
            found.append(f"{line}: it did not before")
    return sorted(found)


def report(breaks):
    return "\n".join([f"{len(breaks)} broken:", *breaks])


def test_python_names_take_the_calls_that_they_took():
    breaks = python_breaks(sorted(set().union(*frozen("python"))))

    assert not breaks, report(breaks)


@pytest.mark.slow
def test_the_workers_names_take_the_calls_that_they_took():
    breaks = in_process(_after_unsloth, sorted(set().union(*frozen("worker"))))

    assert not breaks, report(breaks)


def _after_unsloth(lines):
    import unsloth  # noqa: F401

    return python_breaks(lines)


@pytest.mark.parametrize("part", ["commands", "routes", "recipe"])
def test_all_that_was_offered_still_is(part):
    offered = set(getattr(freeze_surface, part)())
    breaks = [one for lines in frozen(part) for one in listed_breaks(lines, offered)]

    assert not breaks, report(breaks)


def example(first, second=2, *, third=3):
    """For the next test."""


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ("example(first)", []),
        ("example(anything, /, *, second)", []),
        ("removed(first)", ["removed is gone"]),
        ("example(first, other=)", ["the argument other is gone"]),
        ("example(first, third=)", ["third is no longer argument 2"]),
        ("example(first=)", ["first has lost its default"]),
        ("example()", ["first is new and has no default"]),
        ("example(first, **more)", ["**more is gone"]),
    ],
)
def test_a_changed_function_is_caught(old, expected):
    line = f"{__name__}:{old}"

    assert python_breaks([line]) == [f"{line}: {problem}" for problem in expected]


def test_a_removed_flag_and_a_newly_needed_one_are_caught():
    old = ["show", "show --json", "show --out", "show needs --out"]
    new = [
        "show",
        "show --out",
        "show -o",
        "show needs --out|-o",
        "show needs --step",
        "new",
        "new needs --run",
    ]

    assert listed_breaks(old, new) == ["show --json: gone", "show needs --step: it did not before"]
