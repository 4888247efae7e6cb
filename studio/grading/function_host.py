"""The other end of a `FunctionProcess`: loads one function, calls it and checks what it returns."""

import inspect
import json
import math
import os
import reprlib
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

FILE_NAME = "<reward>"
# Advantages are worked out in 32 bits, from squares.
LARGEST_SCORE = 1e15


class Misfit(Exception):
    """The function does not keep to the signature."""


class OutOfTime(BaseException):
    pass


def load(name: str, code: str) -> Callable[..., Any]:
    module = sys.modules["reward"] = ModuleType("reward")
    exec(compile(code, FILE_NAME, "exec"), vars(module))
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise Misfit(f"the code defines no function {name}. Write `def {name}(completions, **columns):`.")
    return function


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> list[float | None]:
    wanted = len(arguments["completions"])
    result = function(**_accepted(function, arguments))
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        raise Misfit(f"it returned {reprlib.repr(result)}. Return a list with a number for each completion.")
    if len(scores := list(result)) != wanted:
        raise Misfit(f"it returned {len(scores)} scores for {wanted} completions. Return one for each.")
    return [_number(score) for score in scores]


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and name not in arguments:
            raise Misfit(f"it takes `{name}`, which is not given. Choose from: {', '.join(arguments)}.")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _number(score: Any) -> float | None:
    if score is None:
        return None
    try:
        number = float(score) if hasattr(score, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= LARGEST_SCORE:
        raise Misfit(
            f"it gave the score {reprlib.repr(score)}. "
            f"Give a number within ±{LARGEST_SCORE:g}, or None for no opinion."
        )
    return number


def _failure(error: BaseException) -> dict[str, Any]:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME
    ]
    problem = str(error) if isinstance(error, Misfit) else f"{type(error).__name__}: {str(error)[:500]}"
    return {
        "problem": problem.encode(errors="replace").decode(),
        "line": lines[-1] if lines else None,
        "timed_out": isinstance(error, OutOfTime),
    }


def _interrupt(*_: object) -> None:
    raise OutOfTime


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    # What the function prints goes to the job's log, and it reads nothing.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGALRM, _interrupt)
    function = None
    for request in map(json.loads, requests):
        try:
            signal.setitimer(signal.ITIMER_REAL, request["seconds"])
            if function is None:
                function = load(request["name"], request["code"])
                reply: dict[str, Any] = {"value": None}
            else:
                reply = {"value": call(function, request["arguments"])}
        except BaseException as error:
            reply = _failure(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
