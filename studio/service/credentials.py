"""The Hugging Face token and the W&B key. They go in and reach workers, and are never shown again."""

import re

from ..errors import InputError
from ..store.database import Store

ONE_WORD = re.compile(r"[!-~]{0,500}")


def save_hub_token(store: Store, token: str) -> None:
    """An empty token forgets the saved one."""
    if token.isspace() or not ONE_WORD.fullmatch(token.strip()):
        raise InputError(
            "That is not a Hugging Face token. Paste only the token itself, which starts with hf_."
        )
    store.home.save_hub_token(token)


def save_wandb_key(store: Store, key: str) -> None:
    """An empty key forgets the saved one."""
    if key.isspace() or not ONE_WORD.fullmatch(key.strip()):
        raise InputError("That is not a Weights & Biases key. Paste only the key itself.")
    store.home.save_wandb_key(key)
