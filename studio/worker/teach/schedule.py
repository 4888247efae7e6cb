"""Keeps a teacher busy with what the journal lacks, until the source ends or a cap is reached."""

from collections import deque
from collections.abc import Callable, Iterator

from ...protocol.specs import GenerateSpec
from .interface import Drop, Maker, Topic, Writer
from .journal import Journal, JournalEntry, Key
from .tally import Tally


class Schedule:
    def __init__(
        self, spec: GenerateSpec, maker: Maker, writer: Writer, journal: Journal, tally: Tally
    ) -> None:
        self._spec, self._maker, self._writer = spec, maker, writer
        self._journal, self._tally = journal, tally
        self._samples = range(spec.settings.samples_each)
        # The topics that have been begun and are not done, each with the samples that have yet to end.
        self._open: dict[int, tuple[Topic, set[int]]] = {}
        self._unsent: deque[tuple[Topic, int]] = deque()
        self._sent = 0
        self._unanswered: dict[Key, Drop] = {}
        self.done: set[int] = set()
        # Those of them that took a request in this launch.
        self.asked = 0

    def run(self, topics: Iterator[Topic], report: Callable[[], None]) -> None:
        upcoming = next(topics, None)
        while True:
            while self._sent < self._spec.settings.at_once:
                if self._unsent:
                    self._writer.ask(*self._unsent.popleft())
                    self._sent += 1
                elif upcoming and self._is_within_caps():
                    self._begin(upcoming)
                    upcoming = next(topics, None)
                    report()
                else:
                    break
            if not self._sent:
                return
            self._collect()
            report()

    def replies_to(self, topic: Topic) -> tuple[list[JournalEntry], list[Drop]]:
        keys = [(topic.row, sample) for sample in self._samples]
        entries = [self._journal.get(key) for key in keys if key not in self._unanswered]
        return entries, [self._unanswered[key] for key in keys if key in self._unanswered]

    def _is_within_caps(self) -> bool:
        """Even if every open topic gives all the rows, and takes all the tokens, that it may."""
        settings, tally = self._spec.settings, self._tally
        if self._spec.trial:
            return True
        if (
            settings.max_rows
            and tally.report.rows + len(self._open) * self._maker.rows_each >= settings.max_rows
        ):
            return False
        if settings.max_total_tokens is None:
            return True
        each = (topic.guessed_tokens + settings.max_tokens for topic, _ in self._open.values())
        return tally.tokens + sum(each) * len(self._samples) < settings.max_total_tokens

    def _begin(self, topic: Topic) -> None:
        if lacking := [sample for sample in self._samples if (topic.row, sample) not in self._journal]:
            self._open[topic.row] = topic, set(lacking)
            self._unsent += ((topic, sample) for sample in lacking)
        else:
            self._finish([topic])

    def _collect(self) -> None:
        whole = []
        for (row, sample), drop in self._writer.collect().items():
            self._sent -= 1
            if drop:
                self._unanswered[row, sample] = drop
            self._open[row][1].remove(sample)
            if not self._open[row][1]:
                whole.append(self._open.pop(row)[0])
        self.asked += len(whole)
        self._finish(whole)

    def _finish(self, topics: list[Topic]) -> None:
        replies = [(topic, *self.replies_to(topic)) for topic in topics]
        ungraded = [entry for _, entries, _ in replies for entry in entries if entry.score is None]
        self._maker.grade([(topic, entries) for topic, entries, _ in replies])
        # A judge's scores are as dear as the replies.
        for entry in (entry for entry in ungraded if entry.score is not None):
            self._journal.add(entry)
        for topic, entries, unanswered in replies:
            self._tally.add(topic, entries, unanswered)
            self.done.add(topic.row)
