"""What runs inside the sandbox. Once the model's code is loaded, nothing here can be trusted."""

import io
import json
import os
import random
import resource
import sys
from typing import Any

FILE_NAME = "<answer>"


class Discard(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def confine(setup: dict[str, Any]) -> None:
    for module in (*setup["modules"], "__future__", "collections.abc"):
        __import__(module)
    random.seed(0)
    limits = {
        resource.RLIMIT_CPU: setup["cpu_seconds"],
        resource.RLIMIT_AS: setup["memory_bytes"],
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: 0,
        # No file, socket or pipe can be opened, so no other module can be imported either.
        resource.RLIMIT_NOFILE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def describe(error: BaseException) -> str:
    where, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == FILE_NAME:
            where = f"line {trace.tb_lineno}, "
        trace = trace.tb_next
    return f"{where}{type(error).__name__}: {error}".removesuffix(": ")


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    print("ready", file=replies, flush=True)
    setup = json.loads(requests.readline())
    confine(setup)
    os.closerange(0, 3)
    sys.stdin, sys.stdout, sys.stderr = io.StringIO(), Discard(), Discard()
    names: dict[str, Any] = {"__name__": "answer"}

    def answer(work: Any, *arguments: Any) -> None:
        try:
            reply = json.dumps({"value": work(*arguments)})
        except BaseException as error:
            reply = json.dumps({"error": describe(error)})
        print(reply, file=replies, flush=True)

    answer(lambda: exec(compile(setup["code"], FILE_NAME, "exec"), names))
    for line in requests:
        answer(names.get(setup["function"]), *json.loads(line))


if __name__ == "__main__":
    main()
