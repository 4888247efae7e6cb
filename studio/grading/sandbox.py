"""Runs a function that a model wrote, under bubblewrap. Only arguments go in, and only values come out.

bubblewrap takes away the network, the files and the other processes; a seccomp filter, new processes; and
`sandbox_guest.py` sets the other limits before the code is loaded.
"""

import ast
import contextlib
import errno
import json
import os
import platform
import re
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import textwrap
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from ..errors import TuneloftError
from .channel import Channel, TooLong

MODULES = ("collections", "copy", "functools", "heapq", "itertools", "math", "operator", "random", "typing")
START_SECONDS = 30
GUEST = Path(__file__).with_name("sandbox_guest.py").read_text()
# For each processor, its number in seccomp, and those of the calls that are refused: clone, clone3, fork,
# vfork; shmget, semget, msgget and unshare, whose memory no limit counts; and add_key, request_key and
# keyctl, because the user's keyring is inherited.
REFUSED_CALLS = {
    "x86_64": (0xC000003E, (56, 435, 57, 58, 29, 64, 68, 272, 248, 249, 250)),
    "aarch64": (0xC00000B7, (220, 435, 194, 190, 186, 97, 217, 218, 219)),
}


@dataclass(frozen=True)
class SandboxLimits:
    """For the whole life of one sandbox, except that the output is for each reply."""

    cpu_seconds: int = 5
    # Generous, so that a busy machine does not lower a score.
    seconds: float = 15
    memory_bytes: int = 512 * 2**20
    output_bytes: int = 2**20


LIMITS = SandboxLimits()


class CodeFailed(Exception):
    """The model's code earns nothing, for this reason."""


class SandboxError(TuneloftError):
    """No fault of the code, so it must not become a score."""


def find_code(text: str, function: str) -> str:
    """The last fenced block that defines the function, or a text that is code and nothing else."""
    blocks = [textwrap.dedent(block.partition("\n")[2]) for block in text.split("```")[1::2]] or [text]
    defining = [block for block in blocks if re.search(rf"^def {function}\(", block, re.MULTILINE)]
    if not defining:
        raise CodeFailed(f"There is no code that defines {function}.")
    try:
        nodes = list(ast.walk(ast.parse(defining[-1])))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CodeFailed(f"The code is not valid Python: {error}") from None
    # This only gives the reason. The sandbox is what keeps libraries out.
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    if others := [name for name in names if name.partition(".")[0] not in (*MODULES, "__future__")]:
        raise CodeFailed(f"The code imports {others[0]}. It may import only {', '.join(MODULES)}.")
    return defining[-1]


class Sandbox:
    def __init__(self, code: str, function: str, limits: SandboxLimits = LIMITS) -> None:
        self._setup = {"code": code, "function": function, "modules": MODULES, **asdict(limits)}
        self._limits = limits
        # Known once it has ended. The kernel counts it, so nothing inside can change it.
        self.cpu_seconds = 0.0

    def __enter__(self) -> Self:
        self._child = _start()
        self._channel = Channel(self._child, self._limits.output_bytes)
        try:
            self._await_start()
            self._deadline = time.monotonic() + self._limits.seconds
            self._ask(self._setup)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _await_start(self) -> None:
        try:
            said = self._channel.receive(time.monotonic() + START_SECONDS)
        except (TimeoutError, EOFError):
            said = b"it gave no reason"
        if said != b"ready":
            raise SandboxError(
                f"bubblewrap could not start Python ({said.decode(errors='replace')}). Allow it to make user "
                "namespaces, which containers and AppArmor may forbid: docs/rewards.md says how."
            )

    def call(self, *arguments: Any) -> Any:
        """The result is whatever JSON the code chose to send."""
        return self._ask(arguments)

    def _ask(self, message: Any) -> Any:
        try:
            self._channel.send(message, self._deadline)
            reply = json.loads(self._channel.receive(self._deadline))
        except TimeoutError:
            raise CodeFailed(f"The code was still running after {self._limits.seconds:g} s.") from None
        except EOFError:
            limit = self._limits.cpu_seconds
            raise CodeFailed(f"The code used up its {limit} s of processor time, or ended itself.") from None
        except TooLong:
            raise CodeFailed(f"The code sent over {self._limits.output_bytes >> 10} KiB at once.") from None
        except (ValueError, RecursionError):
            reply = None
        match reply:
            case {"value": value}:
                return value
            case {"error": str(error)}:
                raise CodeFailed(f"The code failed: {error[:300].encode(errors='replace').decode()}")
        raise CodeFailed("The code wrote something other than its result.")

    def __exit__(self, *exception: object) -> None:
        # Ended from the inside out, so that bubblewrap collects the guest, and its time with it.
        guests = psutil.Process(self._child.pid).children()
        for guest in guests:
            with contextlib.suppress(psutil.NoSuchProcess):
                guest.kill()
        if not guests:
            os.kill(self._child.pid, signal.SIGKILL)
        _, self._child.returncode, usage = os.wait4(self._child.pid, 0)
        self.cpu_seconds = usage.ru_utime + usage.ru_stime
        self._channel.close()


def sandbox_problem() -> str | None:
    """Why model-written code cannot be run here, and the fix. None if it can."""
    try:
        with Sandbox("def works(): return True", "works") as sandbox:
            sandbox.call()
    except (SandboxError, CodeFailed) as error:
        return str(error)
    return None


def _start() -> subprocess.Popen[bytes]:
    if sys.platform != "linux" or platform.machine() not in REFUSED_CALLS:
        raise SandboxError("The sandbox works only on Linux, on x86-64 or ARM64. Train on such a machine.")
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError("bubblewrap is not installed. Install it, as with `sudo apt install bubblewrap`.")
    python = os.path.realpath(vars(sys).get("_base_executable", sys.executable))
    library = Path(sysconfig.get_path("stdlib")).resolve()
    command = [
        bwrap,
        "--unshare-all",
        "--die-with-parent",
        "--new-session",
        "--as-pid-1",
        "--cap-drop",
        "ALL",
    ]
    for path in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", library.parent, python):
        command += ["--ro-bind-try", str(path), str(path)]
    rules, writing = os.pipe()
    os.write(writing, _seccomp_filter())
    os.close(writing)
    command += ["--remount-ro", "/", "--chdir", "/", "--seccomp", str(rules), python, "-SsBP", "-c", GUEST]
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Without /proc, the loader cannot look for libpython beside the program.
            env={"LD_LIBRARY_PATH": str(library.parent), "PYTHONHASHSEED": "0"},
            pass_fds=[rules],
        )
    except OSError as error:
        raise SandboxError(f"{bwrap} could not be started: {error.strerror}. Install it again.") from None
    finally:
        os.close(rules)


def _seccomp_filter() -> bytes:
    """A classic BPF program. The limit on processes would not do: it does not bind root."""
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050000 | errno.EPERM)
    processor, calls = REFUSED_CALLS[platform.machine()]
    # Another processor's calls, and x32's, have other numbers.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, processor), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]
    for number in calls:
        program += [(if_equal, 0, 1, number), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
