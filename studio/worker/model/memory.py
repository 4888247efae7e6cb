"""Running out of a device's memory: trying again with less, or saying what to change."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ...errors import TuneloftError

Result = TypeVar("Result")


def retry_with_less(work: Callable[[], Result], ask_for_less: Callable[[], bool]) -> Result:
    """Until the work fits, or `ask_for_less` finds nothing more to give up."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError as error:
            print(error, flush=True)
            if not ask_for_less():
                raise
        # Outside the handler, whose traceback would keep the failed pass's tensors alive.
        free_memory()


def current_device() -> str:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def out_of_memory_means(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TuneloftError(advice) from None
