"""A generation: a teacher writes rows from prompts or passages. Only a local teacher loads torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from statistics import fmean

from ...data.content_ids import id_of_file
from ...data.importing import import_file
from ...data.records import to_json
from ...errors import InputError
from ...files import atomic_write, remove, remove_partial, write_whole
from ...grading.scorer import Scorer
from ...home import Home
from ...openai_client import key_for, origin_of
from ...protocol.events import CheckpointEvent
from ...protocol.generation import (
    REPLIES_FILE,
    REPORT_FILE,
    TRIED,
    GenerationReport,
    key_name,
    rows_file,
    table_in,
)
from ...protocol.job_folder import JobFolder
from ...protocol.specs import GenerateSpec, Progress
from ..reporting import progress_reporter, warn
from ..teach.answers import AnswerMaker
from ..teach.interface import Drop, Maker, Topic, Writer
from ..teach.journal import Journal
from ..teach.questions import QuestionMaker
from ..teach.remote import RemoteWriter
from ..teach.schedule import Schedule
from ..teach.tally import Tally, estimate, topics_within_caps

REPORT_SECONDS = 1


def run(spec: GenerateSpec, folder: JobFolder) -> GenerationReport:
    settings, progress = spec.settings, progress_reporter(folder)
    with ExitStack() as stack:
        scorer = stack.enter_context(Scorer(settings.graders, "grader")) if settings.graders else None
        maker: Maker = QuestionMaker(spec) if settings.make == "questions" else AnswerMaker(spec, scorer)
        lengths = _survey(spec, maker, progress)
        journal = stack.enter_context(closing(Journal(folder.path / REPLIES_FILE)))
        tally = Tally(spec, maker, len(lengths))
        schedule = Schedule(
            spec, maker, _writer(spec, folder, maker, journal, progress, stack), journal, tally
        )

        # From all over the source: files are often sorted.
        numbers = list(lengths)
        tried = {numbers[place * len(numbers) // TRIED] for place in range(TRIED)}
        topics = (one for one in _topics(maker, tally) if one.row in tried or not spec.trial)
        try:
            schedule.run(topics, _reporter(spec, folder, schedule, tally, progress))
        finally:
            write_whole(folder.path / REPORT_FILE, tally.report.model_copy(update={"seconds_left": None}))

        progress("Writing the rows", 0, 0)
        report = _gather(spec, folder, maker, schedule, lengths)
    report.reused = sum(row in schedule.done for row, _ in journal.earlier)
    write_whole(folder.path / REPORT_FILE, report)
    if not report.rows:
        causes = " ".join(
            f"{one.title}, as in row {one.row:,}: {one.example!r}. {one.advice}" for one in report.dropped
        )
        raise InputError(f"{spec.teacher} wrote no usable row. {causes.strip()}")
    if not spec.trial:
        import_file(rows_file(folder.result), table_in(folder.result), progress)
        report.file_id = id_of_file(rows_file(folder.result))
    return report


def _survey(spec: GenerateSpec, maker: Maker, progress: Progress) -> dict[int, int]:
    """Each topic's length, by its row. Whatever is wrong with the source shows before any request."""
    lengths, first_drop = {}, ""
    for one in maker.topics():
        progress("Reading the source", 0, 0)
        if isinstance(one, Topic):
            lengths[one.row] = one.guessed_tokens
        else:
            first_drop = first_drop or f" Row {one.row:,}: {one.detail}"
    if not lengths:
        raise InputError(f"{spec.source_name} holds nothing to ask about.{first_drop} Choose another source.")
    return lengths


def _topics(maker: Maker, tally: Tally) -> Iterator[Topic]:
    for one in maker.topics():
        if isinstance(one, Drop):
            tally.drop(one)
        else:
            yield one


def _writer(
    spec: GenerateSpec,
    folder: JobFolder,
    maker: Maker,
    journal: Journal,
    progress: Progress,
    stack: ExitStack,
) -> Writer:
    if endpoint := spec.settings.teacher.endpoint:
        lent = Home.from_environment().endpoint_key(key_name(folder.path.name, origin_of(endpoint.url)))
        writer = RemoteWriter(
            spec, endpoint, lent or key_for(endpoint), maker.schema, journal, partial(warn, folder)
        )
        return stack.enter_context(closing(writer))
    from ..teach.local import LocalWriter

    return LocalWriter(spec, maker.schema, journal, partial(warn, folder), progress)


def _reporter(
    spec: GenerateSpec, folder: JobFolder, schedule: Schedule, tally: Tally, progress: Progress
) -> Callable[[], None]:
    written_at, so_far = 0.0, tally.report
    # When the first request had ended, and how many had. Loading is no part of the pace.
    first: tuple[float, int] | None = None

    def report() -> None:
        nonlocal written_at, first
        now = time.monotonic()
        due = min(TRIED, so_far.total) if spec.trial else round(topics_within_caps(spec, so_far))
        progress(f"Asking {spec.teacher}", so_far.done, max(due, so_far.done))
        if first is None and schedule.asked:
            first = now, schedule.asked
            # It has got further, so a kill from now on is not one more in a row.
            folder.append(CheckpointEvent(step=so_far.done))
        elif first and schedule.asked - first[1] >= spec.settings.at_once:
            so_far.seconds_left = max(due - so_far.done, 0) * (now - first[0]) / (schedule.asked - first[1])
        if now - written_at > REPORT_SECONDS:
            written_at = now
            write_whole(folder.path / REPORT_FILE, so_far)

    return report


def _gather(
    spec: GenerateSpec, folder: JobFolder, maker: Maker, schedule: Schedule, lengths: dict[int, int]
) -> GenerationReport:
    """From the journal, in the source's order, so the file is the same whenever each reply came."""
    tally, timed = Tally(spec, maker, len(lengths)), []
    report = tally.report
    folder.result.mkdir(exist_ok=True)
    remove(table_in(folder.result))
    for written in (rows_file(folder.result), table_in(folder.result)):
        remove_partial(written)
    with atomic_write(rows_file(folder.result)) as unfinished, unfinished.open("wb") as file:
        for topic in (one for one in _topics(maker, tally) if one.row in schedule.done):
            entries, unanswered = schedule.replies_to(topic)
            timed += entries if spec.trial else []
            for cells in tally.add(topic, entries, unanswered):
                file.write(to_json(cells).encode(errors="replace") + b"\n")
    if spec.trial:
        length = fmean(lengths.values()) / fmean(lengths[row] for row in schedule.done)
        report.estimate = estimate(spec, report, timed, length)
    elif report.done < report.total or tally.is_cut_short:
        report.capped_by = "max_rows" if report.rows == spec.settings.max_rows else "max_total_tokens"
    return report
