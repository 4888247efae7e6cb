"""The SQLite file, which a server and any number of commands use at once."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, create_engine

from ..errors import TuneloftError
from ..job_folder import JobFolder
from ..settings import Home
from .tables import JobState

BUSY_SECONDS = 30
MIGRATIONS = files("tuneloft.migrations")
FIXES = {
    sqlite3.SQLITE_FULL: "Free some space on its disk.",
    sqlite3.SQLITE_IOERR: "Check that its disk is local and has room.",
    sqlite3.SQLITE_BUSY: "Close other programs that have it open, and try again.",
    sqlite3.SQLITE_READONLY: "Check its permissions.",
    sqlite3.SQLITE_CANTOPEN: "Check its permissions.",
    sqlite3.SQLITE_CORRUPT: "Put back a copy, or move it away to start afresh.",
    sqlite3.SQLITE_NOTADB: "Put back a copy, or move it away to start afresh.",
}


class StoreError(TuneloftError):
    """The database's file or disk is at fault."""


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
        with FileLock(home.root / "migration.lock"), self._explained():
            self._migrate()

    @classmethod
    def from_environment(cls) -> "Store":
        return cls(Home.from_environment())

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Every query in the block sees the same moment."""
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Nobody else writes during the block, so what it reads stays true. Keep it short."""
        with self._explained(), Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            if fix := FIXES.get(getattr(error.orig, "sqlite_errorcode", 0) & 0xFF):
                raise StoreError(f"Cannot use {self.home.database}: {error.orig}. {fix}") from None
            raise

    def folder(self, job: JobState) -> JobFolder:
        return JobFolder(self.home.jobs / job.id)

    def release_space(self) -> None:
        """Give the pages of deleted rows back to the disk."""
        with closing(sqlite3.connect(self.home.database, timeout=BUSY_SECONDS)) as connection:
            # A few at a time, so that a running job's metrics get their turn.
            for _ in range(0, connection.execute("PRAGMA freelist_count").fetchone()[0], 4096):
                connection.executescript("PRAGMA incremental_vacuum(4096)")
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
        self._version: tuple[int] | None = None

    def changed(self) -> bool:
        before = self._version
        self._version = self._connection.execute("PRAGMA data_version").fetchone()
        return bool(self._version != before)


def known_revisions() -> list[str]:
    """Oldest first."""
    return sorted(file.name[:4] for file in (MIGRATIONS / "versions").iterdir() if file.name[0].isdigit())


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    if connection.execute("PRAGMA page_count").fetchone()[0] == 0:
        connection.executescript("PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL")
    connection.executescript("PRAGMA foreign_keys=ON; PRAGMA journal_size_limit=16777216")


def _begin(connection: Connection) -> None:
    writing = connection.get_execution_options().get("writing")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
