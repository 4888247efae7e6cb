"""`hardware`, `submission`, `storage`, `backup`, `restore`, `salvage` and `doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..files import typed_path
from ..home import Home
from ..queue import devices
from ..service import storage
from ..service.doctor import diagnose
from ..service.runs import submission_of
from ..store.backup import Contents, restore_backup, write_backup
from ..store.salvage import SalvagedAdapter, salvage_into
from ..units import size
from .options import AsJson, RunName
from .output import print_json, print_table, remark, remarks, say
from .progress import caught_up_store

STYLES = {"ok": None, "warning": "yellow", "problem": "red"}


def show_hardware(as_json: AsJson = False) -> None:
    uses = devices.hardware(caught_up_store())
    if as_json:
        print_json(uses)
        return
    rows = [
        (
            devices.name_of(use.device),
            use.device.name,
            f"{size(use.device.free_bytes)} of {size(use.device.total_bytes)}",
            f"{use.job.name} ({use.job.stage})" if use.job else use.unused or "Idle",
        )
        for use in uses
    ]
    print_table(("Device", "Name", "Free memory", "Use"), rows)
    for use in uses:
        for sentence in use.waiting:
            say(f"{devices.name_of(use.device)}: {sentence}")


def show_submission(run: RunName, as_json: AsJson = False) -> None:
    submission = submission_of(caught_up_store(), run)
    if as_json:
        print_json(submission)
    else:
        print(submission.text, end="")
        remark(f"The command that submits it: {submission.command}")


def show_storage(
    free: Annotated[str | None, Option(metavar="KEY", help="Delete the item with this key first.")] = None,
    as_json: AsJson = False,
) -> None:
    store = caught_up_store()
    if free is not None:
        removal = storage.removal_of(store, free)
        storage.free(store, free)
        remark(f"Freed {free}. {removal.consequence}")
    usage = storage.usage(store)
    if as_json:
        print_json(usage)
        return
    for disk in usage.disks:
        say(f"{disk.path} ({disk.holds}): {size(disk.free_bytes)} free of {size(disk.total_bytes)}")
    rows = [
        (item.key, item.title, size(item.size_bytes), item.obstacle or item.consequence)
        for item in usage.items
    ]
    print_table(("Key", "What", "Size", "If it is freed"), rows)


def back_up(
    file: Annotated[Path, Argument(metavar="FILE", help="A new file, or an earlier backup to replace.")],
    weights: Annotated[bool, Option("--weights", help="Include fully tuned models.")] = False,
    as_json: AsJson = False,
) -> None:
    contents = write_backup(caught_up_store(), file, weights)
    _show(contents, f"Wrote {file}, {size(typed_path(file).stat().st_size)}.", as_json)


def restore(
    file: Annotated[Path, Argument(metavar="FILE", help="A backup.")], as_json: AsJson = False
) -> None:
    _show(restore_backup(caught_up_store(), file), f"Added from {file}.", as_json)


def _show(contents: Contents, done: str, as_json: bool) -> None:
    if as_json:
        print_json(contents)
        return
    say(f"{done} Runs: {contents.runs:,}. Datasets: {contents.datasets:,}.")
    for note in contents.notes:
        remark(note, "yellow")


def salvage(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    home = Home.from_environment()
    saved = salvage_into(home, folder)
    if as_json:
        print_json(saved)
        return
    say(f"Whole adapters: {sum(one.whole for one in saved.adapters):,} of {len(saved.adapters):,} found.")
    for adapter in saved.adapters:
        say(_fate_of(adapter), None if adapter.whole else "yellow")
    if not saved.database:
        say("No run could be read. Move the database away to start afresh, and restore a backup.", "yellow")
        return
    if saved.tables_with_losses:
        say(f"Rows were lost from these tables: {', '.join(saved.tables_with_losses)}.", "yellow")
    say(
        f"{saved.database} is a sound database. Runs in it: {saved.runs:,}. To go on with it, close the "
        f"studio, move every file called {home.database.name}* out of {home.root}, and copy it there."
    )


def _fate_of(adapter: SalvagedAdapter) -> str:
    if not adapter.folder:
        return f"The adapter of run {adapter.run_id} is lost."
    lacks = (
        "" if adapter.whole else f" It lacks {', '.join(adapter.lost_files) or 'an unknown number of files'}."
    )
    cached = f" Taken from the cache: {', '.join(adapter.from_cache)}." if adapter.from_cache else ""
    return f"{adapter.folder}{':' if lacks or cached else ''}{lacks}{cached}"


def doctor(as_json: AsJson = False) -> None:
    with remarks.status("Testing the device"):
        report = diagnose()
    if as_json:
        print_json(report)
    else:
        devices = [(one.name, size(one.total_bytes), size(one.free_bytes)) for one in report.hardware]
        print_table(("Device", "Memory", "Free"), devices)
        say("\n" + ", ".join(f"{name} {version}" for name, version in report.versions.items()) + "\n")
        for finding in report.findings:
            say(f"{finding.status:8} {finding.topic}: {finding.message}", STYLES[finding.status])
            if finding.fix:
                say(f"{'':8} {finding.fix}")
    if not report.ok:
        raise Exit(1)
