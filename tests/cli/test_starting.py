"""A command imports only what it needs."""

import subprocess
import sys

import pytest
from studio_process import environment_for


@pytest.mark.parametrize("argument", ["--version", "--help", "token"])
def test_a_quick_command_loads_neither_the_database_nor_the_server(argument, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tuneloft", argument]
    done = subprocess.run(command, env=environment_for(tmp_path), capture_output=True, text=True, check=True)

    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert loaded & {"typer", "sqlmodel", "fastapi"} == {"typer"}
