import os
from pathlib import Path

import pytest

from support import servers

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Or each of the processes that tests start would compile certmark again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--fault-jobs", type=int, default=0, help="default: one for each fault")
    parser.addoption("--fault-seed", type=int, default=0)


@pytest.fixture(scope="session")
def shared():
    """Real models, data and reference answers, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With CERTMARK_NO_SKIPS set, a test may skip only for want of a GPU."""
    report = yield
    if (
        report.skipped
        and os.environ.get("CERTMARK_NO_SKIPS")
        and not item.get_closest_marker("cuda")
    ):
        report.outcome = "failed"
        report.longrepr = f"skipped, which CERTMARK_NO_SKIPS forbids: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def watermarked(shared):
    return shared / "models" / "watermarked"


@pytest.fixture(scope="session")
def new_postgres_database():
    with servers.postgres() as new_database:
        yield new_database
