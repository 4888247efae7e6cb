"""Fetching the pinned llama.cpp, which GGUF exports need."""

from ..store.database import Store
from ..store.tables import Fetch
from . import states

FETCH_ID = "llama-cpp"


def start_fetch(store: Store) -> Fetch:
    with store.write() as session:
        fetch = session.get(Fetch, FETCH_ID)
        if fetch is None or not fetch.active:
            fetch = fetch or Fetch(id=FETCH_ID)
            states.enqueue(session, fetch)
    return fetch


def latest_fetch(store: Store) -> Fetch | None:
    with store.read() as session:
        return session.get(Fetch, FETCH_ID)


def stop_fetch(store: Store) -> None:
    with store.write() as session:
        if (fetch := session.get(Fetch, FETCH_ID)) and fetch.active:
            states.request_stop(session, fetch)
