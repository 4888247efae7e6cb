"""Copies out what a damaged database still holds: each adapter as a folder, and a new database."""

import hashlib
import re
import shutil
import sqlite3
import tempfile
from collections import defaultdict, deque
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Select
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session, SQLModel, delete, select

from ..errors import InputError, TuneloftError
from ..files import files_in, stays_inside, typed_path
from ..home import Home
from ..protocol.job_folder import JobFolder
from ..protocol.seals import is_well_formed
from . import adapters
from .damaged import DamagedDatabase
from .database import NEW_DATABASE, UNREADABLE_ROW, Store, code_of, known_revisions
from .tables import JOB_ID, Run

CHUNKS = "adapterchunk"
# The rowid of each chunk of a file, by its position.
Places = dict[int, int]


class SalvagedAdapter(BaseModel):
    run_id: str
    # None if no file of it could be read.
    folder: Path | None
    whole: bool
    lost_files: list[str]
    # These are well formed, and pass whichever of their checksums could still be read.
    from_cache: list[str]


class Salvage(BaseModel):
    adapters: list[SalvagedAdapter]
    # None if the list of its tables is lost.
    database: Path | None
    runs: int
    tables_with_losses: list[str]


def salvage_into(home: Home, folder: Path) -> Salvage:
    """Nothing in the home is changed."""
    folder = typed_path(folder).absolute()
    if not home.database.is_file():
        raise InputError(f"There is no database at {home.database}. Put it back, or check TUNELOFT_HOME.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, so it is left alone. Choose another name.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=".") as name,
        closing(DamagedDatabase(home.database)) as old,
    ):
        scratch = Home(Path(name), Path(name, "jobs"))
        runs = {row[0]: row for row in old.rows("run", "id, name, adapter_stored") if row}
        # Until it is marked as stored, an adapter is in its job's folder.
        unstored = {id for id, _, stored in runs.values() if not stored}
        stored = _chunks_by_run(old)
        cached = {path.name for path in (home.cache / "adapters").glob("*")}
        ids = sorted(id for id in {*stored, *cached, *runs} - unstored if JOB_ID.fullmatch(str(id)))
        saved = [_copy_adapter(old, home, scratch, id, stored.get(id, {})) for id in ids]
        count, losses = _rebuild(old, scratch, saved)
        for adapter in saved:
            title = (
                re.sub(r"[^\w.-]+", "-", str(runs[adapter.run_id][1]))[:60] if adapter.run_id in runs else ""
            )
            _hand_over(adapter, folder / "adapters" / f"{title}-{adapter.run_id}".strip("-."))
        database = None if count is None else scratch.database.rename(folder / home.database.name)
    return Salvage(adapters=saved, database=database, runs=count or 0, tables_with_losses=sorted(losses))


def _chunks_by_run(old: DamagedDatabase) -> dict[str, dict[str, Places]]:
    found: dict[str, dict[str, Places]] = defaultdict(lambda: defaultdict(dict))
    # From the table and from its index: either may have what the other lost.
    for order in ("rowid {0}", "run_id {0}, path {0}, position {0}"):
        for direction in ("ASC", "DESC"):
            query = f"SELECT run_id, path, position, rowid FROM {CHUNKS} ORDER BY {order.format(direction)}"
            for run_id, path, position, rowid in old.scan(query)[0]:
                if isinstance(path, str) and isinstance(position, int) and stays_inside(path):
                    found[run_id][path][position] = rowid
    return found


def _copy_adapter(
    old: DamagedDatabase, home: Home, scratch: Home, id: str, files: dict[str, Places]
) -> SalvagedAdapter:
    target, cache = JobFolder(scratch.jobs / id).result, home.cache / "adapters" / id
    is_listed_whole = bool(files) and any(
        old.scan(f"SELECT path FROM {CHUNKS} {way} WHERE run_id = ?", id)[1] for way in ("", "NOT INDEXED")
    )
    names = {*files, *([] if is_listed_whole else (str(path.relative_to(cache)) for path in files_in(cache)))}
    lost, from_cache = [], []
    for name in sorted(names):
        file, places = target / name, files.get(name, {})
        file.parent.mkdir(parents=True, exist_ok=True)
        # With chunks that may be missing from the list, only the file's format can tell that it is all there.
        if _copy_chunks(old, places, file) and (is_listed_whole or is_well_formed(file)):
            continue
        if _is_good_copy(old, places, cache / name):
            shutil.copyfile(cache / name, file)
            from_cache.append(name)
        else:
            file.unlink()
            lost.append(name)
    whole = bool(names) and not lost and (is_listed_whole or bool(files_in(cache)))
    folder = target if files_in(target) else None
    return SalvagedAdapter(run_id=id, folder=folder, whole=whole, lost_files=lost, from_cache=from_cache)


def _copy_chunks(old: DamagedDatabase, places: Places, target: Path) -> bool:
    with target.open("wb") as file:
        for position, rowid in sorted(places.items()):
            digest, content = old.row(CHUNKS, "sha256, content", ["rowid"], (rowid,)) or (None, None)
            if position != file.tell() or not isinstance(content, bytes) or _sha256(content) != digest:
                return False
            file.write(content)
    return bool(places)


def _is_good_copy(old: DamagedDatabase, places: Places, copy: Path) -> bool:
    if not copy.is_file() or not is_well_formed(copy):
        return False
    with copy.open("rb") as file:
        for position, rowid in places.items():
            file.seek(position)
            digest = old.row(CHUNKS, "sha256", ["rowid"], (rowid,))
            if digest and digest[0] != _sha256(file.read(adapters.CHUNK_BYTES)):
                return False
    return True


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hand_over(adapter: SalvagedAdapter, place: Path) -> None:
    if adapter.folder:
        place.parent.mkdir(exist_ok=True)
        adapter.folder = adapter.folder.rename(place if adapter.whole else f"{place}.incomplete")


def _rebuild(
    old: DamagedDatabase, scratch: Home, saved: list[SalvagedAdapter]
) -> tuple[int | None, set[str]]:
    """The number of runs in the new database, if there can be one, and the tables that lost rows."""
    schema, is_whole = old.scan("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL ORDER BY rowid")
    if not is_whole or not schema:
        return None, set()
    try:
        with closing(sqlite3.connect(scratch.database)) as new:
            new.executescript(NEW_DATABASE)
            for _, _, statement in schema:
                new.execute(statement)
            tables = [name for kind, name, _ in schema if kind == "table" and name != CHUNKS]
            losses = {table for table in tables if not _copy_table(old, new, table)} - {"alembic_version"}
            if not new.execute("SELECT * FROM alembic_version").fetchall():
                new.execute("INSERT INTO alembic_version VALUES (?)", [known_revisions()[-1]])
            _drop_orphans(new, tables)
            new.execute("UPDATE run SET adapter_stored = 0")
            new.commit()
        store = Store(scratch)
        losses |= _drop_unreadable(store)
        with store.read() as session:
            runs = {run.id: run for run in session.exec(select(Run))}
        for adapter in saved:
            if adapter.whole and (run := runs.get(adapter.run_id)):
                adapters.store_adapter(store, run)
                adapter.folder = adapters.cache_folder(store, run)
        store.engine.dispose()
    except (sqlite3.Error, SQLAlchemyError) as error:
        if code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise TuneloftError(
                f"Cannot write {scratch.root.parent}: {error}. Choose another disk."
            ) from None
        # What describes the tables is itself garbled.
        return None, set()
    return len(runs), losses


def _copy_table(old: DamagedDatabase, new: sqlite3.Connection, table: str) -> bool:
    """Tells whether every row was copied."""
    is_whole = True
    for row in old.rows(table):
        marks = ", ".join("?" * len(row or ()))
        if not (row and new.execute(f'INSERT OR IGNORE INTO "{table}" VALUES ({marks})', row).rowcount):
            is_whole = False
    return is_whole


def _drop_orphans(new: sqlite3.Connection, tables: list[str]) -> None:
    """Rows that belong to a run or a dataset that is lost."""
    for table in tables:
        links = new.execute('SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)', [table])
        for column, owner, key in links.fetchall():
            new.execute(f'DELETE FROM "{table}" WHERE "{column}" NOT IN (SELECT "{key}" FROM "{owner}")')


def _drop_unreadable(store: Store) -> set[str]:
    """SQLite has no checksums, so a row may be readable to it and still be garbled. Gives their tables."""
    losses = set()
    with store.write() as session:
        for table in SQLModel.metadata.sorted_tables:
            if _can_read(session, table.select()):
                continue
            losses.add(table.name)
            key = list(table.primary_key)
            for values in session.execute(table.select().with_only_columns(*key)).all():
                which = [column == value for column, value in zip(key, values, strict=True)]
                if not _can_read(session, table.select().where(*which)):
                    session.execute(delete(table).where(*which))
    return losses


def _can_read(session: Session, query: Select[Any]) -> bool:
    try:
        with closing(session.execute(query)) as rows:
            deque(rows, maxlen=0)
    except UNREADABLE_ROW:
        return False
    return True
