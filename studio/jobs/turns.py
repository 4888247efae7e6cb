"""Whose turn it is. Jobs take cards in the order of the queue; light jobs and clusters need none."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from ..store.tables import DataUser, Job, now
from . import cards, states

LIGHT_JOBS_AT_ONCE = 4
# A run that is still being prepared holds its place for this long. After that, a download blocks nobody.
TIME_TO_PREPARE = timedelta(minutes=1)


def due(active: Sequence[Job], candidates: Sequence[Job]) -> Iterator[tuple[Job, list[str] | None]]:
    """The candidates that can be launched now, each with its cards."""
    at_work = sum(job.stage not in states.ON_DEVICE for job in active if job.launched_at)
    light_places, free, promised = LIGHT_JOBS_AT_ONCE - at_work, cards.unheld(active), 0
    for job in candidates:
        if job.stage not in states.ON_DEVICE:
            if now() - job.queued_at < TIME_TO_PREPARE:
                promised += cards.needed_by(job)
            waits_for_data = isinstance(job, DataUser) and job.stage == "import"
            if not job.launched_at and light_places > 0 and not waits_for_data:
                light_places -= 1
                yield job, None
        elif job.launched_at:
            continue
        elif states.on_cluster(job):
            yield job, None
        elif len(free) - promised >= cards.needed_by(job) and (chosen := cards.choose(job, free)):
            free = [name for name in free if name not in chosen]
            yield job, chosen
        else:
            # Or small jobs could keep a large one waiting for ever.
            promised += cards.needed_by(job)
