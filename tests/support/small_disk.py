"""A small disk of a test's own (a tmpfs in a private mount namespace), and a server whose home is on one."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest
from studio_process import StudioProcess

MOUNT = 'mount -t tmpfs -o "$0" none "$1" && echo mounted && exec cat'
UNSHARE = ["unshare", "--map-root-user", "--mount"]


def needs_namespaces():
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs user namespaces")


class Filler:
    """A file that takes up the room on a small disk, and on no other."""

    def __init__(self, path, megabytes):
        self.path, self._bytes = path, megabytes * 2**20

    def leave_free(self, megabytes):
        """Adds to what fills it already."""
        usage = shutil.disk_usage(self.path)
        assert usage.total == self._bytes, "This is not the small disk."
        with (self.path / "filler").open("ab", buffering=0) as filler:
            try:
                filler.write(bytes(max(0, usage.free - int(megabytes * 2**20))))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def make_room(self):
        (self.path / "filler").unlink(missing_ok=True)


class SmallDisk(Filler):
    """Mounted on `place`, for commands that start with `inside`. It lasts until this process closes it."""

    def __init__(self, place, megabytes, options="rw"):
        needs_namespaces()
        Path(place).mkdir(parents=True, exist_ok=True)
        command = [*UNSHARE, "sh", "-c", MOUNT, f"{options},size={megabytes}m", place]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"mounted\n"
        self.inside = [
            "nsenter",
            f"--target={self._holder.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]
        # Its files, from outside.
        super().__init__(Path(f"/proc/{self._holder.pid}/root{place}"), megabytes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


class SmallDiskStudio(StudioProcess):
    def __init__(self, home, megabytes, command, environment=None):
        self._small = SmallDisk(home, megabytes)
        self.command = [*self._small.inside, *command]
        # The home, as the server sees it.
        self.disk, self.leave_free = self._small.path, self._small.leave_free
        self.make_room = self._small.make_room
        super().__init__(home, command=self.command, environment=environment)

    def __exit__(self, *_):
        super().__exit__()
        self._small.__exit__()
