"""Compares a GGUF, as llama.cpp runs it, with what training recorded."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...data.examples.messages import Message
from ...data.tokens.pieces import MARKED_TOOLS
from ...protocol.chat import fixed_text
from ...protocol.manifest import SURE, Manifest, Probe
from ...protocol.results import Check
from ...protocol.specs import Progress, Quantisation
from .call_check import check_call
from .comparison import compare
from .llama_server import LlamaServer, ServerError
from .ollama import Frame, chat, fits_a_system_line, prompt_for

FLOOR = -30.0
SPARE_TOKENS = 32

QUESTION = "Où est ma carte?  It's been 12 days."
CONVERSATIONS = {
    "a question": chat("user", text=QUESTION),
    "a system message": chat("system", "user", text=QUESTION),
    "a later turn": chat("user", "assistant", "user", "assistant", "user", text=QUESTION),
}


def check_prompts(
    server: LlamaServer, manifest: Manifest, tokenizer: Any, frame: Frame | None
) -> list[Check]:
    checks = [_check_tokenizer(server, manifest, tokenizer)]
    if manifest.chat_template:
        checks += [_check_template(server, tokenizer), _check_modelfile(server, manifest, tokenizer, frame)]
    return checks


def _check_tokenizer(server: LlamaServer, manifest: Manifest, tokenizer: Any) -> Check:
    rows = tokenizer.batch_decode([probe.ids for probe in manifest.probes])
    for text in (*rows, *manifest.recipe.special_tokens):
        ours = tokenizer.encode(text, add_special_tokens=False)
        if difference := _difference(tokenizer, ours, server.tokens(text, as_prompt=False)):
            return Check(name="Tokenizer", passed=False, detail=f"In a row or an added token, {difference}")
    return Check(
        name="Tokenizer", passed=True, detail="Rows and added tokens get the ids they had in training."
    )


def _check_template(server: LlamaServer, tokenizer: Any) -> Check:
    for what, messages, ids in _prompts(tokenizer):
        if difference := _difference(
            tokenizer, ids, server.tokens(server.prompt_for(messages), as_prompt=True)
        ):
            return Check(name="Chat template", passed=False, detail=f"With {what}, {difference}")
    return Check(name="Chat template", passed=True, detail="Prompts get the tokens they had in training.")


def _check_modelfile(server: LlamaServer, manifest: Manifest, tokenizer: Any, frame: Frame | None) -> Check:
    """Some templates move or rewrite earlier messages, which a Frame cannot. The user is told of those."""
    if frame is None:
        return Check(
            name="Modelfile", passed=False, detail="The chat template does not print a lone question."
        )
    differences = {
        what: difference
        for what, messages, ids in _prompts(tokenizer)
        if (difference := _difference(tokenizer, ids, server.tokens(frame.render(messages), as_prompt=True)))
    }
    needed = "a system message" if manifest.recipe.system else "a question"
    if needed in differences:
        return Check(name="Modelfile", passed=False, detail=f"With {needed}, {differences[needed]}")
    but = f", except with {' or '.join(differences)}: for that, use llama-server" if differences else ""
    detail = f"Its template gives training's prompt tokens{but}."
    if frame.tools:
        detail += " It carries tools, whose parameters Ollama sorts by name."
    elif "tool_calls" in (manifest.chat_template or ""):
        detail += " It cannot carry this template's tools: for those, use llama-server."
    if not fits_a_system_line(fixed_text(manifest.recipe.system) or ""):
        detail += (
            " A SYSTEM line cannot hold this system prompt, so send it yourself to Ollama 0.30 or later."
        )
    return Check(name="Modelfile", passed=True, detail=detail)


def _prompts(tokenizer: Any) -> Iterator[tuple[str, list[Message], list[int]]]:
    for what, messages in CONVERSATIONS.items():
        prompt = prompt_for(tokenizer, messages) or ""
        # Training never showed a conversation that the template refuses, or drops a message of.
        if prompt.count(QUESTION) == len(messages):
            yield what, messages, tokenizer.encode(prompt, add_special_tokens=False)


def _difference(tokenizer: Any, ours: list[int], theirs: list[int]) -> str | None:
    if ours == theirs:
        return None
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    trained, read = (tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (ours, theirs))
    return f"llama.cpp reads {read} where training had {trained}."


def compare_outputs(
    server: LlamaServer, manifest: Manifest, quantisation: Quantisation, progress: Progress
) -> list[Check]:
    positions = [(probe, index) for probe in manifest.probes for index in range(len(probe.candidates))]
    measured = []
    for done, (probe, index) in enumerate(positions):
        progress("Running the GGUF to check it", done, len(positions))
        # The real next token is often one of the favourites too.
        places = {token: place for place, token in enumerate(probe.candidates[index])}
        own = server.logits(_before(probe, index), list(places), manifest.stop_token_ids[0])
        recorded = [
            [scores[index][place] for place in places.values()] for scores in (probe.trained, probe.base)
        ]
        measured.append(_shared_out(np.array([own, *recorded])))
    exported, trained, base = np.concatenate(measured, axis=1)
    return compare(exported, trained, base, quantisation, manifest.routing_gap)


def _shared_out(scores: Any) -> Any:
    """Each row as log-probabilities among its own candidates."""
    return np.maximum(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True), FLOOR)


def _before(probe: Probe, index: int) -> list[int]:
    """The tokens that lead up to one of a probe's positions."""
    return probe.ids[: len(probe.ids) - len(probe.candidates) + index]


def check_stops(server: LlamaServer, manifest: Manifest, tokenizer: Any) -> Check:
    stop = manifest.stop_token_ids[0]
    token = tokenizer.convert_ids_to_tokens(stop)
    if not server.stops(_before(manifest.probes[0], 0), within=2, forced=stop):
        return Check(
            name="Stops", passed=False, detail=f"Generation runs on past {token}, which ends each answer."
        )
    endings = [ending for probe in manifest.probes if (ending := _sure_ending(probe, stop, tokenizer))]
    if not endings:
        detail = (
            f"Generation ends at {token}. The trained model is not yet sure to write it on the rows tried."
        )
        return Check(name="Stops", passed=True, detail=detail)
    stopped = sum(server.stops(ids, within=length + SPARE_TOKENS) for ids, length in endings)
    detail = f"It ended {stopped} of the {len(endings)} answers that the trained model ends with {token}."
    return Check(name="Stops", passed=2 * stopped >= len(endings), detail=detail)


def check_tools(server: LlamaServer, manifest: Manifest, tokenizer: Any) -> list[Check]:
    """Nothing for a run that trained on no call."""
    if manifest.call_probe is None:
        return []
    check, messages = check_call(manifest.call_probe, manifest, tokenizer, server.write), chat("user")
    ours = tokenizer.apply_chat_template(messages, MARKED_TOOLS, add_generation_prompt=True, tokenize=False)
    try:
        theirs = server.tokens(server.prompt_for(messages, tools=MARKED_TOOLS), as_prompt=True)
        problem = _difference(tokenizer, tokenizer.encode(ours, add_special_tokens=False), theirs)
    except ServerError as error:
        problem = str(error)
    check.detail += f" With a request's own tools, {problem}" if problem else ""
    return [check]


def _sure_ending(probe: Probe, stop: int, tokenizer: Any) -> tuple[list[int], int] | None:
    """From where on the trained model would write the row up to its stop, and how many tokens that is."""
    # A position's last candidate is the token that really comes next.
    ends = [index for index, tokens in enumerate(probe.candidates) if tokens[-1] == stop]
    start = end = ends[-1] + 1 if ends else 0
    while start and probe.trained[start - 1][-1] > SURE:
        start -= 1
    # The server cannot begin an answer in the middle of a character.
    while start < end and tokenizer.decode(probe.ids[len(_before(probe, start)) :]).startswith("\ufffd"):
        start += 1
    return (_before(probe, start), end - start) if start < end else None
