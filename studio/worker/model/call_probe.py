"""A tool call from the training rows, recorded so that an export can be asked to make it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...data.tokens.token_file import TokenFile
from ...grading.calls import read_calls
from ...protocol.manifest import SURE, CallProbe
from .precision import inference

ROWS_SEARCHED = 256
# Together they fit the context that a GGUF is checked with.
LONGEST_PROMPT, LONGEST_REPLY = 1700, 256


def find_call_probe(tokenizer: Any, train: TokenFile, rows_per_example: int) -> CallProbe | None:
    """The shortest, since a CPU may have to write it. Of a pair, only the chosen side is searched."""
    if "tool_calls" not in (tokenizer.chat_template or ""):
        return None
    stride = rows_per_example * max(1, len(train) // rows_per_example // ROWS_SEARCHED)
    found = (
        CallProbe(prompt=prompt, reply=reply)
        for row in range(0, len(train), stride)
        for prompt, reply in _turns(*train[row])
        if read_calls(tokenizer.decode(reply[:-1]))
    )
    return min(found, key=lambda probe: len(probe.prompt) + len(probe.reply), default=None)


def _turns(ids: Any, mask: Any) -> Iterator[tuple[list[int], list[int]]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if 1 < start <= LONGEST_PROMPT and end - start <= LONGEST_REPLY:
            yield ids[:start].tolist(), ids[start:end].tolist()


def measured_call(model: Any, dtype: torch.dtype, probe: CallProbe) -> CallProbe:
    count = len(probe.reply)
    with inference(model, dtype):
        inputs = torch.tensor([probe.prompt + probe.reply[:-1]], device=model.device)
        logits = model(input_ids=inputs, use_cache=False, logits_to_keep=count).logits[0, -count:]
    scores = logits.float().log_softmax(-1)[range(count), probe.reply]
    return probe.model_copy(update={"is_sure": bool(scores.min() > SURE)})


def write_greedily(
    model: Any, dtype: torch.dtype, stops: list[int], prompt: list[int], most: int
) -> list[int]:
    """With transformers' own `generate`, as the user of an export would."""
    plain = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stops, "pad_token_id": stops[0]}
    with inference(model, dtype):
        ids = torch.tensor([prompt], device=model.device)
        written = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **plain
        )
    return list(written[0, len(prompt) :].tolist())
