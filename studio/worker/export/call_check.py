"""Whether an export makes a tool call that its run trained on."""

from collections.abc import Callable
from typing import Any

from ...grading.calls import read_calls, same_calls
from ...protocol.manifest import CallProbe, Manifest
from ...protocol.results import Check

NAME = "Tool call"
SPARE_TOKENS = 32
# From a prompt and a limit to the likeliest tokens.
WriteGreedily = Callable[[list[int], int], list[int]]


def check_call(probe: CallProbe, manifest: Manifest, tokenizer: Any, write: WriteGreedily) -> Check:
    """It is held to the call only if the trained model makes it."""
    written = write(probe.prompt, len(probe.reply) + SPARE_TOKENS)
    given, due = (
        read_calls(tokenizer.decode([id for id in ids if id not in manifest.stop_token_ids])) or []
        for ids in (written, probe.reply)
    )
    asked, names = "Given a training row's prompt and tools", ", ".join(call.name for call in given)
    if given and same_calls(given, due):
        return Check(name=NAME, passed=True, detail=f"{asked}, it called {names} as the row does.")
    if given:
        return Check(
            name=NAME, passed=True, detail=f"{asked}, it called {names}, though not as the row does."
        )
    but = (
        "The trained model makes one." if probe.is_sure else "The trained model is not yet sure to make one."
    )
    return Check(
        name=NAME, passed=not probe.is_sure, detail=f"{asked}, it made no call that can be read. {but}"
    )
