"""The chat job: answers questions from a Unix socket, one at a time, until it has been idle for a while."""

import contextlib
import select
import socket
import tempfile
import traceback
from collections.abc import Callable, Generator
from pathlib import Path

from pydantic import BaseModel

from ...errors import InputError, TuneloftError
from ...protocol.chat import Question, Refusal, Reply
from ...protocol.events import ListeningEvent
from ...protocol.job_folder import JobFolder
from ...protocol.specs import ChatSpec
from ..reporting import announce

# A socket's path may have about 100 bytes, which a job folder or TMPDIR can exceed.
SOCKETS = "/tmp"
# For a caller that neither reads nor hangs up.
PATIENCE_SECONDS = 60

Answerer = Callable[[Question], Generator[Reply, None, None]]


class Served(BaseModel):
    questions: int


def run(spec: ChatSpec, folder: JobFolder) -> Served:
    announce(folder, "Starting the playground")
    from ..generate.chat import ChatSession  # After the announcement: torch takes seconds.

    return serve(spec, folder, ChatSession().answer)


def serve(spec: ChatSpec, folder: JobFolder, answer: Answerer) -> Served:
    questions = 0
    # Only its owner can enter a temporary folder, so no other user can connect.
    with (
        tempfile.TemporaryDirectory(prefix="tuneloft-", dir=SOCKETS) as private,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        path = str(Path(private, "chat"))
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        folder.append(ListeningEvent(socket=path))
        while select.select([listener], [], [], spec.idle_seconds)[0]:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(ConnectionError, TimeoutError):
                connection.settimeout(PATIENCE_SECONDS)
                _converse(connection, answer)
            questions += 1
    return Served(questions=questions)


def _converse(connection: socket.socket, answer: Answerer) -> None:
    """Sending to a caller that has gone raises, which ends the answer at its next token."""
    with connection.makefile("rb") as lines:
        line = lines.readline()
    if line.endswith(b"\n"):
        with contextlib.closing(_replies(line, answer)) as replies:
            for reply in replies:
                connection.sendall(reply.model_dump_json().encode() + b"\n")


def _replies(line: bytes, answer: Answerer) -> Generator[Reply, None, None]:
    """One question's failure is told to its caller, and costs nobody else the loaded model."""
    try:
        yield from answer(Question.model_validate_json(line))
    except TuneloftError as error:
        yield Refusal(text=str(error), bad_input=isinstance(error, InputError))
    except Exception as error:
        traceback.print_exc()
        yield Refusal(text=f"{type(error).__name__}: {error}\nThe playground's log has the details.")
