"""Let today's classes write the rows of a database at an earlier revision."""

from sqlalchemy import text

_LATER_COLUMNS = {
    "workers": "sampler",
    "jobs": "sampler",
    "seeds": "device",
    "uploads": "is_damaged",
}


def add_later_columns(database, *tables):
    kinds = {"sampler": "INTEGER", "device": "TEXT", "is_damaged": "BOOLEAN"}
    with database.write() as session:
        for table in tables:
            column = _LATER_COLUMNS[table]
            session.execute(text(f"ALTER TABLE {table} ADD COLUMN {column} {kinds[column]}"))


def drop_later_columns(database, *tables):
    with database.write() as session:
        for table in tables:
            session.execute(text(f"ALTER TABLE {table} DROP COLUMN {_LATER_COLUMNS[table]}"))
