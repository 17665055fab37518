"""Looking at what a server keeps."""

from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from certmark_store.database import Database
from certmark_store.settings import Settings


@contextmanager
def transaction(server):
    database = Database(Settings(**server.settings))
    try:
        with database.write() as session:
            yield session
    finally:
        database.engine.dispose()


def blobs_of(server, owner):
    """The folders of a job's or an upload's blobs, empty ones included."""
    return list(Settings(**server.settings).blob_place.glob(f"*/*/{owner}"))


def job_totals(server):
    """The metrics that count ended jobs."""
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    counted = ("certmark_jobs_ended_total", "certmark_failures_total")
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in samples if s.name in counted}


def has_not_fallen(totals, earlier):
    """Other tests' jobs may end meanwhile on a shared server."""
    return all(totals.get(name, 0) >= value for name, value in earlier.items())
