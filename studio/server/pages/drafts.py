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

from ...errors import NotFoundError
from ...files import write_whole
from ...hardware.detect import training_device
from ...models.catalog import suggest_model
from ...service import records
from ...store.database import Store
from ...store.tables import Dataset
from ...tasks import task_named
from ..dependencies import TheStore

KEEP_SECONDS = 30 * 24 * 3600

# Requests run in threads, and an autosave can overlap a click.
_writing = threading.Lock()


class Draft(BaseModel):
    id: str
    # Recipe fields, as typed. `dataset` is always the id of a dataset in the studio.
    values: dict[str, str]
    # What the studio itself put into `values` for the data. Whatever differs from it is the user's.
    proposed: dict[str, str] = {}
    # Proposals for earlier data that were taken out, until the user has gone on from the Data step.
    dropped: dict[str, str] = {}
    # Why the last form was refused, by field, for the page that its redirect leads to.
    refused: dict[str, str] = {}
    # The step that Review sent the user back to for those.
    sent_back: str | None = None
    # The fingerprint of the recipe that Review last showed.
    reviewed: str | None = None
    # The id of the latest plan for this machine, and a digest of the settings that it is for.
    plan: str | None = None
    plan_for: str | None = None
    # The form for a Hub dataset, as typed.
    hub: dict[str, str] = {}
    # The values that a sweep tries for each setting, as typed.
    grid: dict[str, str] = {}
    # The dataset that the templates were written or proposed for.
    mapped: str | None = None
    # The address of the sample that the dataset is, if it was chosen as one.
    sample: str | None = None
    # The texts that the rewards are tried on, and the id of the latest trial.
    tried: dict[str, str] = {}
    trial: str | None = None
    # The rewards and the prompts as they were for that trial.
    tried_on: str | None = None
    # The form for making a dataset, as typed, and the dataset that it was typed for.
    making: dict[str, str] = {}
    making_from: str | None = None
    # The id of its latest Try five, and the form as it was then.
    making_trial: str | None = None
    making_tried: dict[str, str] = {}

    @property
    def steps(self) -> list[str]:
        rewards = ["rewards"] if task_named(self.values.get("task")).writes_answers else []
        return ["data", "model", *rewards, "settings", "review"]

    @property
    def has_graders(self) -> bool:
        return self.values.get("graders", "") not in ("", "[]")

    def address(self, step: str) -> str:
        return f"/new/{self.id}/{step}"

    def dataset(self, store: Store) -> Dataset | None:
        with suppress(NotFoundError):
            return records.get(store, Dataset, self.values.get("dataset", ""))
        return None

    def enter(self, values: Mapping[str, str]) -> None:
        self.values |= values
        self.refused, self.sent_back = {}, None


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
        current.enter({name: posted[name] for name in names if name in posted})
    return current


def refuse(store: Store, draft: Draft, problems: Mapping[str, str], sent_back: str | None = None) -> None:
    """A refused form is answered with a redirect, or a reload would post it again over later changes."""
    with editing(store, draft) as current:
        current.refused, current.sent_back = dict(problems), sent_back


def _write(store: Store, draft: Draft) -> None:
    write_whole(_folder(store) / f"{draft.id}.json", draft)


def _folder(store: Store) -> Path:
    return store.home.root / "drafts"
