"""Connections and transactions, alike on SQLite and Postgres."""

import json
import sqlite3
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.orm import Session, sessionmaker

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings
from certmark_store.tables import Base

_SQLITE_FILE = "certmark.db"
_SQLITE_WAIT_SECONDS = 30
_MIGRATIONS = Path(__file__).with_name("migrations")
_VERSION_TABLE = (
    "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, "
    "CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"
)
_MIGRATION_LOCK = 0x63657274
_PAUSE_LIMIT = "idle_in_transaction_session_timeout"
_READ_ONLY = "25006"


class Database:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.data
        if settings.database_url is None:
            settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.engine = _sqlite(settings.data / _SQLITE_FILE)
        else:
            url = _postgres_url(settings.database_url.get_secret_value())
            self.engine = _postgres(url, 2 * settings.lease_seconds)
        self._writer = self.engine.execution_options(writes=True)
        self._reading = sessionmaker(self.engine, expire_on_commit=False)
        self._writing = sessionmaker(self._writer, expire_on_commit=False)

    def read(self) -> Session:
        return self._reading()

    def write(self) -> AbstractContextManager[Session]:
        """A transaction. On SQLite, which has no row locks, it holds the one write lock."""
        return self._writing.begin()

    def migrate(self, revision: str = "head") -> None:
        """Bring the schema up to date. Processes that start together take turns."""
        try:
            self._migrate(revision)
        except (DBAPIError, sqlite3.DatabaseError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            raise InputError(
                "bad_database",
                f"The database cannot be used: {cause}.",
                f"Check the disk and {self._folder / _SQLITE_FILE}, or restore it from a backup."
                if self.engine.dialect.name == "sqlite"
                else "Check CERTMARK_DATABASE_URL, that Postgres is running, and that this user "
                "may make tables there.",
            ) from error

    def _migrate(self, revision: str) -> None:
        if self.engine.dialect.name == "sqlite":
            # Changing the journal mode does not wait for other connections, so queue for it.
            file = self._folder / _SQLITE_FILE
            with FileLock(f"{file}.lock"), closing(sqlite3.connect(file)) as bare:
                bare.execute("PRAGMA journal_mode = WAL")
        with self._writer.begin() as connection:
            if self.engine.dialect.name == "postgresql":
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            if revision != "head" or not _is_made_current(connection):
                _upgrade(connection, revision)


def _is_made_current(connection: Connection) -> bool:
    """Spare the two usual starts Alembic's slow import: a current database, and a new SQLite."""
    newest = max(file.name[:4] for file in _MIGRATIONS.glob("versions/[0-9]*.py"))
    tables = inspect(connection).get_table_names()
    if tables or connection.dialect.name != "sqlite":
        stored = text("SELECT version_num FROM alembic_version")
        return "alembic_version" in tables and connection.scalars(stored).all() == [newest]
    Base.metadata.create_all(connection, checkfirst=False)
    connection.exec_driver_sql(_VERSION_TABLE)
    connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (newest,))
    return True


def _upgrade(connection: Connection, revision: str) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "certmark_store:migrations")
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise InputError(
            "newer_database",
            f"The database was upgraded by a newer certmark than this one. {error}.",
            "Upgrade this one, or restore the backup from before the upgrade.",
        ) from error


def insert(session: Session, table: type[Base]) -> sqlite.Insert | postgresql.Insert:
    """An insert that can say what to do on a conflict."""
    is_sqlite = session.get_bind().dialect.name == "sqlite"
    return sqlite.insert(table) if is_sqlite else postgresql.insert(table)


def allow_pauses(session: Session, seconds: int) -> None:
    """Let this transaction compute for that long between statements."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(text(f"SET LOCAL {_PAUSE_LIMIT} = {1000 * seconds}"))


def require_writable(session: Session) -> None:
    """Raise OperationalError if Postgres is read-only."""
    session.execute(text("DELETE FROM workers WHERE 1 = 0"))


_to_json = partial(json.dumps, allow_nan=False)


def _to_unescaped_json(value: object) -> bytes:
    """An SQL_ASCII database stores any bytes, but cannot query JSON that escapes a letter."""
    return _to_json(value, ensure_ascii=False).encode(errors="backslashreplace")


def _postgres_url(text: str) -> URL:
    """A bare `@` would put part of the password in the host's name, and so in error messages."""
    with suppress(ArgumentError, ValueError):
        url = make_url(text.strip())
        is_whole = "@" not in f"{url.host}{url.database}"
        if is_whole and url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
    raise InputError(
        "bad_database_url",
        "CERTMARK_DATABASE_URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/NAME.",
        "Correct it. In a password, write `@` as `%40`.",
    )


def _postgres(url: URL, most_pause_seconds: float) -> Engine:
    """No setting or prepared statement outlasts a transaction, so PgBouncer can stand between."""
    from psycopg.types.json import set_json_dumps

    engine = create_engine(
        url,
        pool_pre_ping=True,
        hide_parameters=True,
        json_serializer=_to_json,
        connect_args={
            "connect_timeout": 5,
            "tcp_user_timeout": 30_000,
            "client_encoding": "utf8",
            "prepare_threshold": None,
        },
    )

    @event.listens_for(engine, "connect")
    def suit_encoding(connection: Any, _: object) -> None:
        if connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            set_json_dumps(_to_unescaped_json, connection)

    @event.listens_for(engine, "begin")
    def limit_pauses(connection: Connection) -> None:
        """A process that freezes inside a transaction loses it, and with it its locks."""
        if connection.get_execution_options().get("writes"):
            limit = f"{1000 * most_pause_seconds:.0f}"
            connection.exec_driver_sql(f"SET LOCAL {_PAUSE_LIMIT} = {limit}")

    @event.listens_for(engine, "handle_error")
    def as_operational(context: ExceptionContext) -> Exception | None:
        """However the primary was lost, callers see the one error that means "try again"."""
        if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
            context.is_disconnect = True  # After a failover, only a new connection can write.
        if context.is_disconnect and not context.is_pre_ping:
            return OperationalError(None, None, context.original_exception)
        return None

    return engine


def _sqlite(file: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(file)),
        hide_parameters=True,
        json_serializer=_to_json,
        # The driver's own transactions start too late to guard a read that leads to a write.
        connect_args={"timeout": _SQLITE_WAIT_SECONDS, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def set_up(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        # SQLite's own knows only ASCII, so a search would tell Ä from ä.
        connection.create_function("lower", 1, lambda text: text and text.lower())

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine
