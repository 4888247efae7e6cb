"""Code here reaches only for files, listeners and processes that the test has set up."""

import socket
import subprocess
from dataclasses import replace

import psutil
import pytest

from tuneloft.errors import InputError
from tuneloft.grading import sandbox
from tuneloft.grading.catalog import check_rewards
from tuneloft.grading.sandbox import LIMITS, CodeFailed, Sandbox
from tuneloft.recipe.reward import Reward


@pytest.fixture
def run(working_sandbox):
    def run(body, *arguments, **limits):
        with Sandbox(f"import os, sys\ndef f(*a):\n    {body}", "f", replace(LIMITS, **limits)) as box:
            return box.call(*arguments)

    return run


@pytest.fixture
def bubblewrap_alone(monkeypatch):
    """Lets the code open files and sockets, to show that there is still nothing to reach."""
    monkeypatch.setattr(sandbox, "GUEST", sandbox.GUEST.replace("RLIMIT_NOFILE: 0", "RLIMIT_NOFILE: 64"))


def test_values_go_in_and_come_out(run):
    assert run("print('noise'); return {'sum': a[0] + a[1]}", 2, 3) == {"sum": 5}
    with pytest.raises(CodeFailed, match="line 3, ZeroDivisionError"):
        run("return 1 / 0")


@pytest.mark.parametrize("layers", ["all", "bubblewrap_alone"])
def test_there_is_no_network(run, request, layers):
    if layers != "all":
        request.getfixturevalue(layers)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = "import socket; socket.create_connection(('127.0.0.1', a[0]), 2)"
        with pytest.raises(CodeFailed, match="open files" if layers == "all" else "refused|unreachable"):
            run(connect, listener.getsockname()[1])

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_users_files_are_not_there(run, bubblewrap_alone, tmp_path):
    (tmp_path / "diary").write_text("private")

    assert run("return [os.path.exists(path) for path in a]", str(tmp_path), __file__) == [False, False]
    with pytest.raises(CodeFailed, match="FileNotFoundError"):
        run("return open(a[0]).read()", str(tmp_path / "diary"))
    with pytest.raises(CodeFailed, match="Read-only"):
        run("os.makedirs(a[0])", str(tmp_path / "new"))
    assert list(tmp_path.iterdir()) == [tmp_path / "diary"]


def test_the_environment_and_other_processes_are_not_there(run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_for_tests")

    assert "hf_for_tests" not in run("return list(os.environ.values())")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other, pytest.raises(CodeFailed, match="Lookup"):
        run("os.kill(a[0], 0)", other.pid)


@pytest.mark.parametrize(
    ("body", "limits", "reason"),
    [
        ("while True: pass", {"cpu_seconds": 1}, "1 s of processor time"),
        ("import time; time.sleep(600)", {"seconds": 1}, "still running after 1 s"),
        ("return len(bytearray(2**30))", {}, "MemoryError"),
        ("return os.fork()", {}, "PermissionError"),
        ("import _thread; _thread.start_new_thread(int, ())", {}, "can't start new thread"),
        ("return 'x' * 2**21", {}, "over 1024 KiB"),
        ("while True: os.write(4, b'x' * 4096)", {}, "over 1024 KiB"),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", {}, "not allowed"),
        ("os._exit(0)", {}, "ended itself"),
    ],
)
def test_limits_hold_and_leave_nothing_running(run, body, limits, reason):
    before = psutil.Process().children(recursive=True)

    with pytest.raises(CodeFailed, match=reason):
        run(body, **limits)

    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize("name", ["play_2048", "matrix_product"])
def test_without_bubblewrap_the_task_is_refused(name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(InputError, match=r"needs a sandbox.*apt install bubblewrap"):
        check_rewards([Reward(name=name)], has_answers=False)


def test_a_bubblewrap_that_cannot_work_is_refused_with_its_reason(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"
    )
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(InputError, match=r"No permissions to create new namespace.*user namespaces"):
        check_rewards([Reward(name="play_2048")], has_answers=False)
