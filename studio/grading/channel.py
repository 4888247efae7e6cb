"""Lines of JSON to and from a child process that may hang, die or flood."""

import json
import os
import selectors
import subprocess
import time
from typing import IO, Any


class TooLong(Exception):
    pass


class Channel:
    """Raises TimeoutError at the deadline, EOFError once the child is gone, and TooLong."""

    def __init__(self, child: subprocess.Popen[bytes], max_bytes: int) -> None:
        assert child.stdin and child.stdout
        self._to, self._from, self._max_bytes = child.stdin, child.stdout, max_bytes
        self._received = bytearray()
        os.set_blocking(self._to.fileno(), False)

    def send(self, message: Any, deadline: float) -> None:
        left = memoryview(json.dumps(message, default=str).encode() + b"\n")
        while left:
            _wait(self._to, selectors.EVENT_WRITE, deadline)
            try:
                left = left[os.write(self._to.fileno(), left) :]
            except BrokenPipeError:
                raise EOFError from None

    def receive(self, deadline: float) -> bytes:
        while b"\n" not in self._received:
            _wait(self._from, selectors.EVENT_READ, deadline)
            if not (piece := os.read(self._from.fileno(), 2**16)):
                raise EOFError
            self._received += piece
            if len(self._received) > self._max_bytes:
                raise TooLong
        line, _, self._received = self._received.partition(b"\n")
        return bytes(line)

    def close(self) -> None:
        self._to.close()
        self._from.close()


def _wait(pipe: IO[bytes], event: int, deadline: float) -> None:
    with selectors.PollSelector() as selector:
        selector.register(pipe, event)
        if (left := deadline - time.monotonic()) <= 0 or not selector.select(left):
            raise TimeoutError
