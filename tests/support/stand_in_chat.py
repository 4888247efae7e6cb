"""The real chat worker and its socket, with no model. It says the last message back, word by word.

"forever" never ends, "refuse" is bad input, and "settings" gets the question itself as JSON.
"call" thinks, and then calls every tool that it may. A text is only echoed, with a token for each byte.
"""

import itertools
import sys
import time
from pathlib import Path

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Chunk, Done, Logprobs, ScoredToken, TextQuestion, ToolCall
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.worker.__main__ import main
from tuneloft.worker.jobs import chat

folder = JobFolder(Path(sys.argv[1]))
under_way = []


def echo(question):
    likeliest = [ScoredToken(spelling=list(b"?"), logprob=-0.5)]
    for choice in range(question.choices):
        text = question.prompts[choice // question.n]
        tokens = [
            ScoredToken(spelling=[byte], logprob=-place or None, top=likeliest)
            for place, byte in enumerate(text.encode())
        ]
        yield [Chunk(kind="text", text=text, choice=choice), Logprobs(tokens=tokens, choice=choice)]
        yield Done(
            finish_reason="length", prompt_tokens=len(tokens), completion_tokens=0, seconds=0, choice=choice
        )


def answer(question):
    if isinstance(question, TextQuestion):
        yield from echo(question)
        return
    said = question.messages[-1]["content"]
    said = said if isinstance(said, str) else said[-1]["text"]
    yield Chunk(kind="status", text="Answering")
    if said == "refuse":
        raise InputError("The conversation is too long.")
    if said == "call":
        yield Chunk(kind="reasoning", text="A tool would know.")
        yield [ToolCall(name=name, arguments={"city": "Zürich"}) for name in question.offer.callable]
        yield Chunk(kind="note", text="A late note.")
        yield Done(finish_reason="tool_calls", prompt_tokens=7, completion_tokens=9, seconds=0)
        return
    words = {"forever": itertools.repeat("more"), "settings": [question.model_dump_json()]}.get(said)
    words = words or said.split()
    under_way.append(question)
    (folder.path / "answering").touch()
    try:
        for word in itertools.islice(words, question.max_tokens):
            yield Chunk(kind="text", text=word + " ")
            time.sleep(0.005)
    finally:
        under_way.pop()
        if not under_way:
            (folder.path / "answering").unlink()
    count = min(len(words), question.max_tokens or len(words))
    reason = "stop" if count == len(words) else "length"
    yield Done(finish_reason=reason, prompt_tokens=7, completion_tokens=count, seconds=0)


chat.run = lambda spec, folder: chat.serve(spec, folder, answer)
sys.exit(main(folder))
