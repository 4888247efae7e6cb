"""What has been entered in the wizard, kept on disk so that Back, reload and a restart lose nothing."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from fastapi import Depends
from fastapi import Path as InPath
from pydantic import BaseModel

from ...catalog import suggest_model
from ...errors import NotFoundError
from ...hardware.detect import training_device
from ...jobs.datasets import get_dataset
from ...store.database import Store
from ...store.tables import Dataset
from ..dependencies import TheStore

KEEP_SECONDS = 30 * 24 * 3600

# Requests run in threads, and an autosave can overlap a click.
_writing = threading.Lock()


class Draft(BaseModel):
    id: str
    # Recipe fields, as typed. `dataset` is always the id of a dataset in the studio.
    values: dict[str, str]
    # The form for a Hub dataset, as typed.
    hub: dict[str, str] = {}
    # The values that a sweep tries for each setting, as typed.
    grid: dict[str, str] = {}
    # The dataset that the templates were written or proposed for.
    mapped: str | None = None
    # The texts that the rewards are tried on, and the id of the latest try.
    tried: dict[str, str] = {}
    trial: str | None = None

    @property
    def steps(self) -> list[str]:
        rewards = ["rewards"] if self.values.get("task") == "grpo" else []
        return ["data", "model", *rewards, "settings", "review"]

    def address(self, step: str) -> str:
        return f"/new/{self.id}/{step}"

    def dataset(self, store: Store) -> Dataset | None:
        with suppress(NotFoundError):
            return get_dataset(store, self.values.get("dataset", ""))
        return None


def create_draft(store: Store, values: Mapping[str, str]) -> Draft:
    draft = Draft(
        id=secrets.token_hex(6),
        values={"model": suggest_model(training_device()).id, **values},
        mapped=values.get("dataset") if "prompt" in values else None,
    )
    with _writing:
        _folder(store).mkdir(exist_ok=True)
        for path in _folder(store).iterdir():
            if time.time() - path.stat().st_mtime > KEEP_SECONDS:
                path.unlink()
        _write(store, draft)
    return draft


def read_draft(store: TheStore, draft_id: Annotated[str, InPath(pattern="^[0-9a-f]{12}$")]) -> Draft:
    try:
        return Draft.model_validate_json((_folder(store) / f"{draft_id}.json").read_bytes())
    except FileNotFoundError:
        raise NotFoundError("This set-up is gone: each is kept for 30 days. Start a new run.") from None


TheDraft = Annotated[Draft, Depends(read_draft)]


@contextmanager
def editing(store: Store, draft: Draft) -> Iterator[Draft]:
    """The draft as it is now. Changes are saved at the end of the block."""
    with _writing:
        current = read_draft(store, draft.id)
        yield current
        _write(store, current)


def save_values(store: Store, draft: Draft, posted: Mapping[str, str], names: tuple[str, ...]) -> Draft:
    with editing(store, draft) as current:
        current.values |= {name: posted[name] for name in names if name in posted}
    return current


def _write(store: Store, draft: Draft) -> None:
    partial = _folder(store) / "partial"
    partial.write_text(draft.model_dump_json(), encoding="utf-8")
    partial.replace(_folder(store) / f"{draft.id}.json")


def _folder(store: Store) -> Path:
    return store.home.root / "drafts"
