"""What an address copied from the Hub's website names."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import InputError

_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*).*|hf://(.*)", re.IGNORECASE
)
# What follows a repository's name in the addresses of its pages.
_AT_A_REVISION = ("tree", "blob", "resolve", "commit")
_PAGES = (*_AT_A_REVISION, "viewer", "discussions")


class HubAddress(NamedTuple):
    id: str
    revision: str | None = None
    # Those that the dataset viewer was showing.
    config: str | None = None
    split: str | None = None


def hub_address(text: str, of_dataset: bool) -> HubAddress | None:
    """None for anything but an address on the Hub, such as a plain id or a path."""
    if not (match := _ADDRESS.fullmatch(text.strip())):
        return None
    parts = [unquote(part) for part in (match[1] or match[2] or "").split("/") if part]
    kind = parts.pop(0) if parts[:1] in (["datasets"], ["spaces"], ["collections"]) else "models"
    if not parts or kind != ("datasets" if of_dataset else "models"):
        wanted = "dataset" if of_dataset else "model"
        raise InputError(
            f"That is not the address of a {wanted}. Open the {wanted}'s own page, and copy that."
        )
    # The oldest repositories have no owner.
    length = 1 if parts[1:2] and parts[1] in _PAGES else 2
    id, (page, first, second) = "/".join(parts[:length]), [*parts[length:], None, None, None][:3]
    if page == "viewer":
        return HubAddress(id, config=first, split=second)
    if of_dataset and page in _AT_A_REVISION and second:
        raise InputError(f"That is the address of a part of {id}. Give {id} itself, or download the file.")
    return HubAddress(id, first if page in _AT_A_REVISION and first != "main" else None)
