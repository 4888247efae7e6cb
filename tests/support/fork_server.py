"""Forks a stand-in worker or a studio for each `fork_client.py`, which spares them their imports."""

import fcntl
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib import import_module, reload

VARIABLE = "TEST_FORK_SERVER"
MODULES = [
    "openai",
    "tuneloft.data.audit.report",
    "tuneloft.worker.__main__",
    "tuneloft.worker.jobs.ask",
    "tuneloft.worker.jobs.chat",
    "tuneloft.worker.jobs.generate",
    "tuneloft.worker.jobs.import_dataset",
]


@contextmanager
def serving():
    """Gives the address. The server leaves when its standard input closes."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/forks")
        listener.listen()
        command = [sys.executable, "-I", __file__, str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield address


@cache
def _load_the_studio():
    import_module("tuneloft.cli.program")
    import_module("tuneloft.server.app")
    templates = import_module("tuneloft.server.pages.rendering")._templates
    for name in templates.list_templates(["html"]):
        templates.get_template(name)
    import_module("sqlalchemy.orm").configure_mappers()


def _fork_for_each_client(listener):
    """Returns only in a fork, with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if connection.recv(1, socket.MSG_PEEK) == b"s":
            _load_the_studio()
        gc.freeze()
        if os.fork() == 0:
            gc.enable()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _take_the_place_of_the_client(connection):
    _, (*streams, lifeline), *_ = socket.recv_fds(connection, 1, 4)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as request:
        sys.argv[:], folder, variables = marshal.load(request)
    os.environ.clear()
    os.environ.update(variables)
    # Of all that is imported, only this has read the server's environment.
    reload(sys.modules["huggingface_hub.constants"])
    os.chdir(folder)
    os.setsid()
    # The kernel kills this process as the client dies, so before the studio can see that it has.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)
    connection.sendall(str(os.getpid()).encode())
    # It stays open for as long as the process lives.
    connection.detach()


if __name__ == "__main__":
    gc.disable()
    for module in MODULES:
        import_module(module)
    _take_the_place_of_the_client(_fork_for_each_client(socket.socket(fileno=int(sys.argv[1]))))
    runpy.run_path(sys.argv[0], run_name="__main__")
