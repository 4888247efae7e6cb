"""A teacher at an OpenAI-compatible address."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, TuneloftError
from ...openai_client import Endpoint, EndpointClient, EndpointReply, RequestRefusedError, UnavailableError
from ...protocol.specs import GenerateSpec
from .asking import as_api_messages
from .interface import Drop, Topic
from .journal import Journal, JournalEntry, Key

ATTEMPTS = 6
# Somebody is watching, and the address may be mistyped.
ATTEMPTS_IN_A_TRIAL = 3
# This many refusals before any reply are taken to be about the settings, and not about the rows.
REFUSALS_AT_THE_START = 10
# A request is sent a second time once it has been out this long, and this many times the slowest reply.
OVERDUE_SECONDS = 20
OVERDUE_FACTOR = 10
REPLIES_TO_GO_BY = 3
LOOK_SECONDS = 0.25
ARE_YOU_THERE = [{"role": "user", "content": "Say OK."}]


@dataclass
class Outstanding:
    topic: Topic
    since: float
    is_repeated: bool = False


class RemoteWriter:
    def __init__(
        self,
        spec: GenerateSpec,
        endpoint: Endpoint,
        key: str | None,
        schema: dict[str, Any] | None,
        journal: Journal,
        tell: Callable[[str], None],
    ) -> None:
        self._settings, self._journal, self._tell = spec.settings, journal, tell
        attempts = ATTEMPTS_IN_A_TRIAL if spec.trial else ATTEMPTS
        self._client = EndpointClient(endpoint, key, spec.settings.timeout, attempts, self._note_wait)
        shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        self._format = None if schema is None else shape
        self._outstanding: dict[Key, Outstanding] = {}
        self._ended: queue.SimpleQueue[tuple[Key, Drop | Exception | None]] = queue.SimpleQueue()
        self._replies = self._refusals = 0
        self._slowest = self._waits_until = 0.0
        self._has_told_of_waiting = False

    def close(self) -> None:
        self._client.close()

    def ask(self, topic: Topic, sample: int) -> None:
        self._outstanding[topic.row, sample] = Outstanding(topic, time.monotonic())
        self._send(topic, sample)

    def collect(self) -> dict[Key, Drop | None]:
        ended: dict[Key, Drop | None] = {}
        with suppress(queue.Empty):
            while True:
                key, outcome = self._ended.get(block=not ended, timeout=LOOK_SECONDS)
                if self._outstanding.pop(key, None) is None:
                    continue
                if isinstance(outcome, Exception):
                    raise outcome
                self._refusals += bool(outcome and outcome.cause == "refused")
                if outcome and self._refusals >= REFUSALS_AT_THE_START and not self._has_answered():
                    raise InputError(
                        f"{outcome.detail} It has answered none. Check the settings that it names."
                    )
                ended[key] = outcome
        self._repeat_the_overdue()
        return ended

    def _has_answered(self) -> bool:
        return bool(self._replies or self._journal.earlier)

    def _send(self, topic: Topic, sample: int) -> None:
        def work() -> None:
            try:
                self._ended.put(((topic.row, sample), self._get(topic, sample)))
            except Exception as error:
                self._ended.put(((topic.row, sample), error))

        # Not a pool, in which a request that hangs would keep its place after its repeat was answered.
        threading.Thread(target=work, daemon=True).start()

    def _repeat_the_overdue(self) -> None:
        patience, now = max(OVERDUE_SECONDS, OVERDUE_FACTOR * self._slowest), time.monotonic()
        for (_, sample), request in self._outstanding.items() if self._replies >= REPLIES_TO_GO_BY else ():
            if not request.is_repeated and now - max(request.since, self._waits_until) > patience:
                request.is_repeated = True
                self._send(request.topic, sample)

    def _get(self, topic: Topic, sample: int) -> Drop | None:
        asked_at = time.time()
        try:
            try:
                reply = self._chat(topic)
            except UnavailableError as error:
                self._check_is_there(error)
                try:
                    reply = self._chat(topic)
                except UnavailableError as again:
                    self._check_is_there(again)
                    return Drop(topic.row, "failed", str(again))
        except RequestRefusedError as refusal:
            return Drop(topic.row, "refused", str(refusal))
        seconds = time.time() - asked_at
        entry = JournalEntry(row=topic.row, sample=sample, reply=reply, asked_at=asked_at, seconds=seconds)
        self._journal.add(entry)
        self._replies += 1
        # Waits to try again say nothing of how long a reply takes.
        if time.monotonic() - seconds > self._waits_until:
            self._slowest = max(self._slowest, seconds)
        return None

    def _check_is_there(self, error: UnavailableError) -> None:
        """An outage ends the job, to go on later. A row that alone makes the server fail does not."""
        try:
            with suppress(RequestRefusedError):
                self._client.chat(ARE_YOU_THERE, attempts=2, max_tokens=16)
        except UnavailableError:
            kept = " What it has written is kept, and is not asked for again." * self._has_answered()
            raise TuneloftError(f"{error}{kept}") from None

    def _chat(self, topic: Topic) -> EndpointReply:
        settings, shape, messages = self._settings, self._format, as_api_messages(topic.messages)
        options = {
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "tools": topic.tools,
        }
        try:
            return self._client.chat(messages, response_format=shape, **options)
        except RequestRefusedError as refusal:
            if shape is None or (self._replies and self._format):
                raise
            reply = self._client.chat(messages, **options)
            if self._format:
                self._format = None
                self._tell(
                    f"{refusal} It answers without `response_format`, so only the prompt asks for JSON."
                )
            return reply

    def _note_wait(self, cause: str, seconds: float) -> None:
        self._waits_until = max(self._waits_until, time.monotonic() + seconds)
        print(f"{cause}. Asking again in {seconds:.1f} s.", flush=True)
        if not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            self._tell(f"{cause}. Such requests are sent again after a wait, and the log lists them.")
