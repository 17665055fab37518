import pytest

from certmark_store.database import Database
from certmark_store.settings import Settings


@pytest.fixture(params=["sqlite", "postgres"])
def empty_database(request, tmp_path):
    url = (
        request.getfixturevalue("new_postgres_database")() if request.param == "postgres" else None
    )
    database = Database(Settings(data=tmp_path, database_url=url, broker_url=url))
    yield database
    database.engine.dispose()


@pytest.fixture
def database(empty_database):
    empty_database.migrate()
    return empty_database
