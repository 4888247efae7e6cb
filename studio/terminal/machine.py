"""`hardware`, `submission`, `storage`, `backup` and `restore`."""

from pathlib import Path

from ..jobs import cards, storage
from ..jobs.clusters.submission import submission_of
from ..store.backup import Contents, write_backup
from ..store.restoring import restore_backup
from ..units import size
from .output import print_json, print_table, remark, say
from .waiting import caught_up_store


def show_hardware(as_json: bool) -> None:
    uses = cards.hardware(caught_up_store())
    if as_json:
        print_json([use.model_dump(mode="json") for use in uses])
        return
    rows = [
        (
            cards.name_of(use.device),
            use.device.name,
            f"{size(use.device.free_bytes)} of {size(use.device.total_bytes)}",
            f"{use.job.name} ({use.job.stage})" if use.job else use.unused or "Idle",
        )
        for use in uses
    ]
    print_table(("Device", "Name", "Free memory", "Use"), rows)


def show_submission(run: str, as_json: bool) -> None:
    submission = submission_of(caught_up_store(), run)
    if as_json:
        print_json(submission.model_dump(mode="json"))
    else:
        print(submission.text, end="")
        remark(f"The command that submits it: {submission.command}")


def show_storage(free: str | None, as_json: bool) -> None:
    store = caught_up_store()
    if free is not None:
        storage.free(store, free)
        remark(f"Freed {free}.")
    usage = storage.usage(store)
    if as_json:
        print_json(usage.model_dump(mode="json"))
        return
    for disk in usage.disks:
        say(f"{disk.path} ({disk.holds}): {size(disk.free_bytes)} free of {size(disk.total_bytes)}")
    rows = [
        (item.key, item.title, size(item.size_bytes), "In use now." if item.in_use else item.consequence)
        for item in usage.items
    ]
    print_table(("Key", "What", "Size", "If it is freed"), rows)


def back_up(file: Path, weights: bool, as_json: bool) -> None:
    contents = write_backup(caught_up_store(), file, weights)
    _show(contents, f"Wrote {file}, {size(file.expanduser().stat().st_size)}.", as_json)


def restore(file: Path, as_json: bool) -> None:
    _show(restore_backup(caught_up_store(), file), f"Added from {file}.", as_json)


def _show(contents: Contents, done: str, as_json: bool) -> None:
    if as_json:
        print_json(contents.model_dump(mode="json"))
        return
    say(f"{done} Runs: {contents.runs:,}. Datasets: {contents.datasets:,}.")
    for note in contents.notes:
        remark(note, "yellow")
