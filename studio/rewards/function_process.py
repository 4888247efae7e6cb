"""A reward function in a process of its own, which can be ended when it takes too long."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any

from ..errors import InputError
from .catalog import describe_line
from .channel import Channel

SECRETS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "TUNELOFT_TOKEN")
# For the code's imports, on top of its time limit.
LOAD_SECONDS = 60
MAX_REPLY_BYTES = 2**24


class Died(InputError):
    pass


class FunctionProcess:
    """Starts at the first call, and again after a call that ended it. Its globals last in between."""

    def __init__(self, name: str, code: str) -> None:
        self._name, self._code = name, code
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None

    def call(self, arguments: dict[str, Any], seconds: float) -> list[float | None]:
        """Raises TimeoutError, or an InputError that points to the line."""
        if self._running is None:
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.function_host"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name not in SECRETS},
                process_group=0,
            )
            self._running = child, Channel(child, MAX_REPLY_BYTES)
            self._ask({"name": self._name, "code": self._code}, max(seconds, LOAD_SECONDS))
        scores: list[float | None] = self._ask({"arguments": arguments}, seconds)
        return scores

    def _ask(self, request: dict[str, Any], seconds: float) -> Any:
        assert self._running
        child, channel = self._running
        # The host interrupts itself at the limit, to say where it was. Some code does not let it.
        deadline = time.monotonic() + seconds + 1
        try:
            channel.send({**request, "seconds": seconds}, deadline)
            reply = json.loads(channel.receive(deadline))
        except TimeoutError:
            reply = {"timed_out": True, "line": None}
        except EOFError:
            self.close()
            raise Died(
                f"The reward {self._name} ended its process (status {child.returncode}). "
                "Check that it does not exit, crash or run out of memory."
            ) from None
        if "value" in reply:
            return reply["value"]
        self.close()
        if reply.get("timed_out"):
            problem = f"still running after {seconds:g} s."
            raise TimeoutError(describe_line(self._name, self._code, reply["line"], problem))
        raise InputError(describe_line(self._name, self._code, reply["line"], reply["problem"]))

    def close(self) -> None:
        if self._running:
            (child, channel), self._running = self._running, None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            channel.close()
