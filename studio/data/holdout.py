"""A seeded split in which no prompt is on both sides."""

import hashlib
from collections import Counter

from .examples import Example

# With fewer examples than this, a share that rounds to nothing holds nothing out.
_ENOUGH_TO_SPARE_ONE = 10


def fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def prompt_key(example: Example) -> int:
    """Equal for examples that open with the same request, whatever its case or spacing."""
    if "text" in example.data:
        prompt = example.data["text"]
    else:
        messages = example.data.get("messages") or example.data["prompt"]
        prompt = next((turn for turn in messages if turn["role"] == "user"), messages[0])["content"]
    return fingerprint(" ".join(prompt.casefold().split()))


def choose_held_out(prompts: Counter[int], share: float, seed: int) -> set[int]:
    """Whole groups of equal prompts, up to the share. Neither the model nor the rows' order matters."""
    total = prompts.total()
    room = max(round(total * share), int(share > 0 and total >= _ENOUGH_TO_SPARE_ONE))
    chosen: set[int] = set()
    for key in sorted(prompts, key=lambda key: fingerprint(f"{seed} {key}")) if room else ():
        if prompts[key] <= room:
            chosen.add(key)
            room -= prompts[key]
    return chosen
