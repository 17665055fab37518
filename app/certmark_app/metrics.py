"""Prometheus metrics. They come from the database, so every API process gives the same ones.

No label names a project, a key or an upload.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import Executable, SelectBase, func, literal, select, union_all
from sqlalchemy.orm import Session

from certmark_store import heartbeat, queue
from certmark_store.jobs import LIVE
from certmark_store.tables import DELETED, DeletedJobs, Job, Tally


def _summed(kept: SelectBase, deleted: SelectBase) -> Executable:
    """Add up the last column by the others. In one query, a job counts once even as it goes."""
    *labels, count = union_all(kept, deleted).subquery().c
    return select(*labels, func.sum(count)).group_by(*labels)


_BY_STATUS = _summed(
    select(Job.status, Job.kind, func.count())
    .where(Job.status != DELETED)
    .group_by(Job.status, Job.kind),
    select(DeletedJobs.status, DeletedJobs.kind, DeletedJobs.total),
)
_BY_CODE = _summed(
    select(Job.error["code"].as_string().label("code"), literal(1)).filter_by(status="failed"),
    select(DeletedJobs.code, DeletedJobs.total).filter_by(status="failed"),
)


@dataclass
class Metrics(Collector):
    session: Session

    def collect(self) -> Iterator[Metric]:
        yield from self._queue()
        yield from self._jobs()
        yield from self._tallies()

    def _queue(self) -> Iterator[Metric]:
        depth, age = queue.waiting(self.session), queue.longest_wait(self.session)
        yield GaugeMetricFamily("certmark_queue_depth", "Shards that wait for a worker.", depth)
        yield GaugeMetricFamily(
            "certmark_queue_age_seconds", "The longest that a job has waited for its turn.", age
        )
        workers = GaugeMetricFamily("certmark_workers", "Live workers.", labels=["device"])
        devices = heartbeat.live_devices(self.session)
        for device in ("cpu", "cuda"):
            workers.add_metric([device], devices.count(device))
        yield workers

    def _jobs(self) -> Iterator[Metric]:
        labels = ["status", "kind"]
        live = GaugeMetricFamily("certmark_jobs_unfinished", "Jobs under way.", labels=labels)
        ended = CounterMetricFamily("certmark_jobs_ended", "Jobs that have ended.", labels=labels)
        for status, kind, count in self.session.execute(_BY_STATUS):
            (live if status in LIVE else ended).add_metric([status, kind], int(count))
        failures = CounterMetricFamily("certmark_failures", "Failed jobs.", labels=["code"])
        for code, count in self.session.execute(_BY_CODE):
            failures.add_metric([code], int(count))
        yield from (live, ended, failures)

    def _tallies(self) -> Iterator[Metric]:
        totals = {(row.name, row.kind): row.total for row in self.session.scalars(select(Tally))}
        draws = sum(total for (name, _), total in totals.items() if name == heartbeat.DRAWS)
        yield CounterMetricFamily("certmark_draws", "Draws behind finished results.", draws)
        shards = HistogramMetricFamily("certmark_shard_seconds", "Shard times.", labels=["kind"])
        ends = heartbeat.SHARD_BUCKETS
        for kind in sorted({kind for _, kind in totals}):
            counts = accumulate(totals.get((heartbeat.shard_bucket(end), kind), 0) for end in ends)
            buckets = list(zip(map(floatToGoString, ends), counts, strict=True))
            shards.add_metric([kind], buckets, totals.get((heartbeat.SHARD_SECONDS, kind), 0))
        yield shards
