"""The real llama.cpp and Ollama, and servers of our own on loopback."""

import os
import shutil
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tuneloft.protocol.job_folder import JobFolder


def folder_of(program):
    """TEST_TOOLS, which .ci/run sets, is searched in place of the PATH."""
    tools = os.environ.get("TEST_TOOLS")
    if found := shutil.which(program, path=tools):
        return Path(found).parent
    ending = pytest.fail if tools or os.environ.get("CI") else pytest.skip
    return ending(f"{program} is not installed. .ci/run shows how to get it for the tests.")


def llama_cpp_folder():
    return folder_of("convert_hf_to_gguf.py")


@contextmanager
def on_loopback(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def run_job(path, spec, environment, change=None):
    """The job's last event. It changes the process, so call it in one of its own."""
    from tuneloft.worker import __main__ as worker

    os.environ.update(environment, TUNELOFT_HOME=str(path.parent / "home"))
    if change:
        change()
    folder = JobFolder(path)
    folder.write_spec(spec)
    worker.main(folder)
    last, _ = list(folder.read())[-1]
    return last.data
