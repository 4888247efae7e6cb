"""The fresh process that checks an export. It is started early, to import while the files are written."""

import json
import os
import subprocess
import sys
from pathlib import Path

from pydantic import TypeAdapter

from ...hardware.detect import training_device
from ...hardware.device import MASKS
from ...protocol.results import UNCHECKED_STATUS, Check, Checked

_started_ahead: list["Checker"] = []


class Checker:
    def __init__(self, beside_a_job: bool = False) -> None:
        command = [sys.executable, "-m", f"{__package__}.verifying"]
        environment = os.environ | (dict.fromkeys(MASKS, "") if beside_a_job else {})
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)

    def check(
        self, source: Path, base: Path | None, export: Path, work: Path, log: Path, beside: bool
    ) -> Checked:
        report = work / "checks.json"
        arguments = [log, source, base or "", export, report, *(["beside"] if beside else [])]
        self._process.communicate(json.dumps(list(map(str, arguments))).encode())
        if (status := self._process.returncode) not in (0, UNCHECKED_STATUS):
            why = (
                f"The check's process ended with status {status}, perhaps for lack of memory; the log may "
                "say. Close other programs and export again."
            )
            return Checked(checks=[], unchecked=why)
        checks = TypeAdapter(list[Check]).validate_json(report.read_bytes())
        return Checked(checks=checks[1:], unchecked=checks[0].detail) if status else Checked(checks=checks)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def start_ahead(beside_a_job: bool = False) -> None:
    """Have one ready for `take`."""
    sees_a_taken_gpu = beside_a_job and training_device().kind != "cpu"
    if sees_a_taken_gpu or not all(checker.is_alive for checker in _started_ahead):
        dismiss()
    if not _started_ahead:
        _started_ahead.append(Checker(beside_a_job))


def take(beside_a_job: bool) -> Checker:
    return _started_ahead.pop() if _started_ahead else Checker(beside_a_job)


def dismiss() -> None:
    """End one that was started ahead and not taken."""
    if _started_ahead:
        _started_ahead.pop().dismiss()
