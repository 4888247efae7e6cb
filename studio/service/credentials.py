"""The Hub's token, and the keys of W&B and of endpoints. They reach workers, and are never shown again."""

import re

from ..errors import InputError
from ..openai_client import checked_url, origin_of
from ..store.database import Store

ONE_WORD = re.compile(r"[!-~]{0,500}")
# Some clouds' keys are signed tokens.
LONG_WORD = re.compile(r"[!-~]{0,8000}")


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


def save_endpoint_key(store: Store, url: str, key: str) -> None:
    """For every model at that address's host and port. An empty key forgets the saved one."""
    if key.isspace() or not LONG_WORD.fullmatch(key.strip()):
        raise InputError("That is not an API key. Paste only the key itself.")
    store.home.save_endpoint_key(_origin(url), key)


def has_endpoint_key(store: Store, url: str) -> bool:
    return bool(store.home.endpoint_key(_origin(url)))


def _origin(url: str) -> str:
    try:
        return origin_of(checked_url(url))
    except ValueError as error:
        raise InputError(f"{error}.") from None
