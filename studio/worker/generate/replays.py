"""A step of decoding, replayed from a CUDA graph: it is hundreds of kernels, each quicker than its launch."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.packed.passes import capture_stream, warming_up


class Replay:
    """For `work` that reads only buffers that stay in place. A result holds until the next replay."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
        if self._graph:
            self._graph.replay()
            return self._results
        # The trial that a capture needs is the step itself: a recurrent state must move on only once.
        with warming_up():
            results = work()
        torch.cuda.synchronize()
        self._capture(work)
        return results

    def _capture(self, work: Callable[[], tuple[Tensor, Tensor | None]]) -> None:
        """Not with `torch.cuda.graph`, which first empties the allocator's cache, and training's with it."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # To collect an old graph now would spoil the capture.
        gc.disable()
        try:
            with torch.cuda.stream(capture_stream()):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    self._results = work()
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        self._graph = graph
