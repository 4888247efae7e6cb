"""Uploads of verified exports to the Hub."""

from sqlmodel import col, select

from ..catalog import HUB_ID
from ..errors import InputError
from ..store.database import Store
from ..store.tables import Push
from . import records, states
from .exports import get_export, verified_folder
from .runs import find_run


def repo_name(text: str) -> str:
    if not HUB_ID.fullmatch(text.strip()):
        raise InputError(
            "Name the repository as in your-name/my-model, with letters, digits, - _ and . alone."
        )
    return text.strip()


def start_push(store: Store, export_id: str, repo: str, private: bool = True) -> Push:
    """The same push, if it is still under way, is given back."""
    repo = repo_name(repo)
    export = get_export(store, export_id)
    verified_folder(store, export)
    same = {"export_id": export.id, "run_id": export.run_id, "repo": repo, "private": private}
    with store.write() as session:
        find_run(session, export.run_id)
        for earlier in session.exec(select(Push).filter_by(**same)):
            if earlier.active:
                return earlier
        push = Push.model_validate(same)
        states.enqueue(session, push)
    return push


def get_push(store: Store, id: str) -> Push:
    return records.get(store, Push, id)


def list_pushes(store: Store, run_id_or_name: str) -> list[Push]:
    """Newest first."""
    with store.read() as session:
        ours = select(Push).where(Push.run_id == find_run(session, run_id_or_name).id)
        return list(session.exec(ours.order_by(col(Push.created_at).desc())))


def stop_push(store: Store, id: str) -> Push:
    return records.stop(store, Push, id)
