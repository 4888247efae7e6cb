"""Callables under the names that their arguments were released with."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def with_old_arguments(function: Callable[..., Any], **new_names: str) -> Any:
    """Each keyword is an old name, and its value today's. A class gives a subclass."""
    if isinstance(function, type):
        constructor = with_old_arguments(function.__init__, **new_names)  # type: ignore[misc]
        members = {"__init__": constructor, "__annotations__": function.__annotations__}
        return type(function.__name__, (function,), members)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{new_names.get(name, name): x for name, x in keywords.items()})

    signature, old_names = inspect.signature(function), {new: old for old, new in new_names.items()}
    renamed = [one.replace(name=old_names.get(name, name)) for name, one in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=renamed)  # type: ignore[attr-defined]
    return call
