"""A real server whose home is on a small disk of its own: a tmpfs in a private mount namespace."""

import shutil
import subprocess
from pathlib import Path

import pytest
from studio_process import StudioProcess

MOUNT = 'mount -t tmpfs -o size="$0" none "$TUNELOFT_HOME" && exec "$@"'
UNSHARE = ["unshare", "--map-root-user", "--mount"]


class SmallDiskStudio(StudioProcess):
    def __init__(self, home, megabytes, command, environment=None):
        if subprocess.run([*UNSHARE, "true"]).returncode:
            pytest.skip("needs user namespaces")
        command = [*UNSHARE, "sh", "-c", MOUNT, f"{megabytes}m", *command]
        super().__init__(home, command=command, environment=environment)

    @property
    def disk(self):
        """The home, as the server sees it."""
        return Path(f"/proc/{self.process.pid}/root{self.home}")

    def leave_free(self, megabytes):
        self.make_room()
        (self.disk / "filler").write_bytes(bytes(shutil.disk_usage(self.disk).free - megabytes * 2**20))

    def make_room(self):
        (self.disk / "filler").unlink(missing_ok=True)
