"""`doctor`: the report of `tuneloft.doctor`, as text."""

import typer

from ..doctor import diagnose
from ..units import size
from .output import print_json, print_table, remarks, say

STYLES = {"ok": None, "warning": "yellow", "problem": "red"}


def doctor(as_json: bool) -> None:
    with remarks.status("Testing the device"):
        report = diagnose()
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        devices = [(one.name, size(one.total_bytes), size(one.free_bytes)) for one in report.hardware]
        print_table(("Device", "Memory", "Free"), devices)
        say("\n" + ", ".join(f"{name} {version}" for name, version in report.versions.items()) + "\n")
        for finding in report.findings:
            say(f"{finding.status:8} {finding.topic}: {finding.message}", STYLES[finding.status])
            if finding.fix:
                say(f"{'':8} {finding.fix}")
    if not report.ok:
        raise typer.Exit(1)
