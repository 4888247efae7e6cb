"""The real chat worker and its socket, with no model. It says the last message back, word by word.

"forever" never ends, "refuse" is bad input, and "settings" gets the question itself as JSON.
"""

import itertools
import sys
import time
from pathlib import Path

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Chunk, Done
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.worker.__main__ import main
from tuneloft.worker.jobs import chat

folder = JobFolder(Path(sys.argv[1]))


def answer(question):
    said = question.messages[-1]["content"]
    yield Chunk(kind="status", text="Answering")
    if said == "refuse":
        raise InputError("The conversation is too long.")
    words = {"forever": itertools.repeat("more"), "settings": [question.model_dump_json()]}.get(said)
    words = words or said.split()
    (folder.path / "answering").touch()
    try:
        for word in itertools.islice(words, question.max_tokens):
            yield Chunk(kind="text", text=word + " ")
            time.sleep(0.005)
    finally:
        (folder.path / "answering").unlink()
    count = min(len(words), question.max_tokens or len(words))
    reason = "stop" if count == len(words) else "length"
    yield Done(finish_reason=reason, prompt_tokens=7, completion_tokens=count, seconds=0)


chat.run = lambda spec, folder: chat.serve(spec, folder, answer)
sys.exit(main(folder))
