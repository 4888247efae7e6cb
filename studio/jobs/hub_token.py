"""The Hugging Face token. It goes in and reaches workers, and is never shown again."""

import re

from ..errors import InputError
from ..store.database import Store


def save_hub_token(store: Store, token: str) -> None:
    """An empty token forgets the saved one."""
    if not re.fullmatch(r"[!-~]{0,500}", token.strip()):
        raise InputError(
            "That is not a Hugging Face token. Paste only the token itself, which starts with hf_."
        )
    store.home.save_hub_token(token)


def has_hub_token(store: Store) -> bool:
    return bool(store.home.hub_token())
