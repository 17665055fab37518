"""Connections and transactions, alike on SQLite and Postgres."""

import json
import sqlite3
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.orm import Session, sessionmaker

from certmark_store.settings import Settings

_SQLITE_FILE = "certmark.db"
_SQLITE_WAIT_SECONDS = 30
_MIGRATION_LOCK = 0x63657274


class Database:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.data
        if settings.database_url is None:
            settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.engine = _sqlite(settings.data / _SQLITE_FILE)
        else:
            self.engine = _postgres(make_url(settings.database_url.get_secret_value()))
        self._writer = self.engine.execution_options(writes=True)
        self._reading = sessionmaker(self.engine, expire_on_commit=False)
        self._writing = sessionmaker(self._writer, expire_on_commit=False)

    def read(self) -> Session:
        return self._reading()

    def write(self) -> AbstractContextManager[Session]:
        """A transaction. On SQLite, which has no row locks, it holds the one write lock."""
        return self._writing.begin()

    def migrate(self) -> None:
        """Bring the schema up to date. Processes that start together take turns."""
        from alembic import command
        from alembic.config import Config

        if self.engine.dialect.name == "sqlite":
            # Changing the journal mode does not wait for other connections, so queue for it.
            file = self._folder / _SQLITE_FILE
            with FileLock(f"{file}.lock"), closing(sqlite3.connect(file)) as bare:
                bare.execute("PRAGMA journal_mode = WAL")
        with self._writer.begin() as connection:
            if self.engine.dialect.name == "postgresql":
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "certmark_store:migrations")
            command.upgrade(config, "head")


_to_json = partial(json.dumps, allow_nan=False)


def _postgres(url: URL) -> Engine:
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    return create_engine(
        url,
        pool_pre_ping=True,
        hide_parameters=True,
        json_serializer=_to_json,
        connect_args={"connect_timeout": 5},
    )


def _sqlite(file: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(file)),
        hide_parameters=True,
        json_serializer=_to_json,
        # The driver's own transactions start too late to guard a read that leads to a write.
        connect_args={"timeout": _SQLITE_WAIT_SECONDS, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine
