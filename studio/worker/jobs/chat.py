"""The chat job: answers all who call at a Unix socket, side by side, until it has been idle for a while."""

import contextlib
import selectors
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Generator
from pathlib import Path

from pydantic import BaseModel

from ...errors import DeviceBusyError, InputError, TuneloftError
from ...protocol.chat import QUESTIONS, AnyQuestion, Refusal, Reply
from ...protocol.events import ListeningEvent
from ...protocol.job_folder import JobFolder
from ...protocol.specs import ChatSpec
from ..reporting import announce

# A socket's path may have about 100 bytes, which a job folder or TMPDIR can exceed.
SOCKETS = "/tmp"
# For a caller that neither reads nor hangs up.
PATIENCE_SECONDS = 60
# While the only callers left are slow to ask or to read.
PAUSE_SECONDS = 0.002

# Each item is what a caller hears before the next caller has a turn.
Answerer = Callable[[AnyQuestion], Generator[Reply | list[Reply], None, None]]


class Served(BaseModel):
    questions: int


def run(spec: ChatSpec, folder: JobFolder) -> Served:
    announce(folder, "Starting the playground")
    # After the announcement: torch takes seconds.
    import torch

    from ..generate.chat import ChatSession

    if beside_a_job := spec.kind == "chat_beside":
        # With every core in use twice, both jobs' threads would mostly wait for each other.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    return serve(spec, folder, ChatSession(beside_a_job).rounds)


def serve(spec: ChatSpec, folder: JobFolder, answer: Answerer) -> Served:
    """In one thread, which is also the one that a signal to stop reaches."""
    questions = 0
    exchanges: list[_Exchange] = []
    # Only its owner can enter a temporary folder, so no other user can connect.
    with (
        tempfile.TemporaryDirectory(prefix="tuneloft-", dir=SOCKETS) as private,
        socket.socket(socket.AF_UNIX) as listener,
        selectors.DefaultSelector() as arrivals,
    ):
        path = str(Path(private, "chat"))
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        arrivals.register(listener, selectors.EVENT_READ)
        folder.append(ListeningEvent(socket=path))
        while exchanges or arrivals.select(spec.idle_seconds):
            pause = 0 if any(one.is_answering for one in exchanges) else PAUSE_SECONDS
            while arrivals.select(pause):
                exchanges.append(_Exchange(listener.accept()[0], answer))
                questions, pause = questions + 1, 0
            exchanges = [one for one in exchanges if one.take_a_turn()]
    return Served(questions=questions)


class _Exchange:
    """One connection. Nothing here waits, so a slow caller holds up no other."""

    def __init__(self, connection: socket.socket, answer: Answerer) -> None:
        connection.setblocking(False)
        self._connection, self._answer = connection, answer
        self._heard, self._unsent = bytearray(), bytearray()
        self._rounds: Generator[Reply | list[Reply], None, None] | None = None
        self._has_ended, self._moved_at = False, time.monotonic()

    @property
    def is_answering(self) -> bool:
        return self._rounds is not None and not self._has_ended

    def take_a_turn(self) -> bool:
        """Whether it needs another. A caller that has gone ends its answer."""
        with contextlib.suppress(ConnectionError):
            self._listen()
            self._go_on()
            self._send()
            if (self._unsent or not self._has_ended) and time.monotonic() - self._moved_at < PATIENCE_SECONDS:
                return True
        if self._rounds:
            self._rounds.close()
        self._connection.close()
        return False

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := self._connection.recv(2**16):
                self._heard += data
                self._moved_at = time.monotonic()
            raise ConnectionError

    def _go_on(self) -> None:
        if self._rounds is None and self._heard.endswith(b"\n"):
            self._rounds = _replies(bytes(self._heard), self._answer)
        if self._rounds and not self._has_ended:
            said = next(self._rounds, None)
            self._has_ended = said is None
            if not self._unsent:
                self._moved_at = time.monotonic()
            for reply in said if isinstance(said, list) else filter(None, [said]):
                self._unsent += reply.model_dump_json().encode() + b"\n"

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
                self._moved_at = time.monotonic()


def _replies(line: bytes, answer: Answerer) -> Generator[Reply | list[Reply], None, None]:
    """One question's failure is told to its caller, and costs nobody else the loaded model."""
    try:
        yield from answer(QUESTIONS.validate_json(line))
    except TuneloftError as error:
        needs_device = isinstance(error, DeviceBusyError)
        yield Refusal(text=str(error), bad_input=isinstance(error, InputError), needs_device=needs_device)
    except Exception as error:
        traceback.print_exc()
        yield Refusal(text=f"{type(error).__name__}: {error}\nThe playground's log has the details.")
