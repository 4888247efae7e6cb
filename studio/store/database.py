"""The SQLite file, which a server and any number of commands use at once."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError
from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, create_engine

from ..errors import InputError, TuneloftError
from ..home import Home
from ..protocol.job_folder import JobFolder
from .reserve import Reserve
from .suspension import suspended_holder
from .tables import JobState

BUSY_SECONDS = 30
MIGRATIONS = files("tuneloft.migrations")
NEW_DATABASE = "PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL"
# What a column's own reader raises.
UNREADABLE_ROW = (ValueError, LookupError, TypeError, InputError)
DAMAGED = (
    "It is damaged. `tuneloft salvage FOLDER` copies out the adapters and the runs that can still be read. "
    "Then put back a copy, or move it away to start afresh."
)
FIXES = {
    sqlite3.SQLITE_FULL: "Free some space on its disk.",
    sqlite3.SQLITE_IOERR: "Check that its disk is local and has room.",
    sqlite3.SQLITE_BUSY: "Close other programs that have it open, and try again.",
    sqlite3.SQLITE_READONLY: "Check its permissions.",
    sqlite3.SQLITE_CANTOPEN: "Check its permissions.",
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_NOTADB: DAMAGED,
}
# What SQLite may say when there is no room, or no quota.
LACK_OF_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
MOST_PAGES_AT_ONCE = 4096
# Moving a page rewrites its neighbours too.
ROOM_TO_MOVE_A_PAGE = 4 * 4096


class StoreError(TuneloftError):
    """The database's file or disk is at fault."""


class DiskFullError(StoreError):
    """The database's disk has no room."""


class Store:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.engine = create_engine(
            URL.create("sqlite", database=str(home.database)),
            connect_args={"timeout": BUSY_SECONDS, "isolation_level": None},
            max_overflow=-1,
        )
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._writer = self.engine.execution_options(writing=True)
        self.reserve = Reserve(home.root)
        # Even reading makes two files beside the database.
        self.reserve.make_room()
        with _waiting_for(home.root / "migration.lock"), self.explained(may_use_reserve=True):
            self._migrate()

    @classmethod
    def from_environment(cls) -> "Store":
        store = cls(Home.from_environment())
        store.reserve.top_up()
        return store

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Every query in the block sees the same moment."""
        with self.explaining_rows(), Session(self.engine) as session:
            yield session

    @contextmanager
    def explaining_rows(self) -> Iterator[None]:
        """SQLite has no checksums, so damage within a long value shows only when that is parsed."""
        try:
            with self.explained():
                yield
        except (JSONDecodeError, ValidationError) as error:
            cause = str(error).partition("\n")[0]
            raise StoreError(f"Cannot read a row of {self.home.database} ({cause}). {DAMAGED}") from error

    @contextmanager
    def write(self, may_use_reserve: bool = True) -> Iterator[Session]:
        """Nobody else writes during the block, so what it reads stays true. Keep it short."""
        if may_use_reserve:
            self.reserve.make_room()
        with (
            self.explained(may_use_reserve),
            Session(self._writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def explained(self, may_use_reserve: bool = False) -> Iterator[None]:
        """Turns the faults of the database's file and disk into errors that name the fix."""
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            if (code := code_of(cause)) not in FIXES:
                raise
            database = self.home.database
            if code in LACK_OF_ROOM:
                is_full = self.reserve.is_full(self.home.root)
                if may_use_reserve and code != sqlite3.SQLITE_CANTOPEN:
                    # For the next try.
                    self.reserve.spend()
                if is_full:
                    problem = f"The disk that holds {database} is full. Free some space and try again."
                    raise DiskFullError(problem) from None
            holder = suspended_holder(database) if code == sqlite3.SQLITE_BUSY else None
            said = str(cause).partition(" with text ")[0]
            raise StoreError(f"Cannot use {database}: {said}. {holder or FIXES[code]}") from None

    def folder(self, job: JobState) -> JobFolder:
        return JobFolder(self.home.jobs / job.id)

    def release_space(self) -> None:
        """Give the pages of deleted rows back to the disk."""
        with (
            self.explained(may_use_reserve=True),
            closing(sqlite3.connect(self.home.database, timeout=BUSY_SECONDS)) as connection,
        ):
            left = connection.execute("PRAGMA freelist_count").fetchone()[0]
            while left > 0:
                # A few at a time, so that a running job's metrics get their turn and the log of changes fits.
                self.reserve.make_room()
                fitting = shutil.disk_usage(self.home.root).free // ROOM_TO_MOVE_A_PAGE
                pages = min(max(fitting, 16), MOST_PAGES_AT_ONCE)
                connection.executescript(f"PRAGMA incremental_vacuum({pages}); PRAGMA wal_checkpoint")
                left -= pages
            connection.executescript("PRAGMA busy_timeout=200; PRAGMA wal_checkpoint(TRUNCATE)")

    def _migrate(self) -> None:
        known, current = known_revisions(), self._revision()
        if current == known[-1]:
            return
        if current is not None and current not in known:
            raise TuneloftError(f"A newer Tuneloft wrote {self.home.database}. Update this one to open it.")
        # Imported late: most starts have nothing to migrate.
        from alembic import command, config

        settings = config.Config()
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self._writer.begin() as connection:
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")

    def _revision(self) -> str | None:
        with self.engine.connect() as connection:
            if not self.engine.dialect.has_table(connection, "alembic_version"):
                return None
            return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


class ChangeWatcher:
    """Tells, in microseconds, whether any process has written since the last look."""

    def __init__(self, store: Store) -> None:
        self._connection = sqlite3.connect(store.home.database, timeout=BUSY_SECONDS, check_same_thread=False)
        self._store = store
        self._version: tuple[int] | None = None

    def changed(self) -> bool:
        before = self._version
        with self._store.explained():
            self._version = self._connection.execute("PRAGMA data_version").fetchone()
        return bool(self._version != before)


def table_folder(store: Store, dataset_id: str) -> Path:
    return store.home.datasets / dataset_id


def code_of(error: BaseException | None) -> int:
    """SQLite's primary result code, or 0."""
    if isinstance(error, sqlite3.OperationalError) and str(error).startswith("Could not decode to UTF-8"):
        return sqlite3.SQLITE_CORRUPT
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def known_revisions() -> list[str]:
    """Oldest first."""
    return sorted(file.name[:4] for file in (MIGRATIONS / "versions").iterdir() if file.name[0].isdigit())


@contextmanager
def _waiting_for(file: Path) -> Iterator[None]:
    """A lock, for as long as its holder is at work."""
    lock = FileLock(file, timeout=2)
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            if holder := suspended_holder(file):
                raise StoreError(holder) from None
    try:
        yield
    finally:
        lock.release()


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    if connection.execute("PRAGMA page_count").fetchone()[0] == 0:
        connection.executescript(NEW_DATABASE)
    connection.executescript("PRAGMA foreign_keys=ON; PRAGMA journal_size_limit=16777216")
    # Some builds overwrite all that is deleted, so deleting an adapter would first need as much room again.
    connection.execute("PRAGMA secure_delete=FAST")


def _begin(connection: Connection) -> None:
    writing = connection.get_execution_options().get("writing")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
