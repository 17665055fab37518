"""Every accepted job ends in one sound certificate, whatever dies while it runs.

Each fault strikes while a shard is in hand. `--fault-jobs 50` is the long form, and `--fault-seed`
changes the order of the faults, their victims and their timing.
"""

import random
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from redis import Redis
from sqlalchemy.exc import OperationalError

from certmark import Client, check_certificate
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Certificate, Job, Now, Shard
from support import servers
from support.requests import upload_tiny

pytestmark = pytest.mark.slow

LEASE_SECONDS = 2
SAMPLES = 12_000


class Part:
    """A server that can be started again."""

    def __init__(self, stack, start):
        self._start, self._stack = start, stack.enter_context(ExitStack())
        self.restart()

    def restart(self):
        self._stack.close()
        self.handle = self._stack.enter_context(self._start())

    @property
    def process(self):
        return getattr(self.handle, "process", self.handle)

    def kill_alone(self):
        """Its children must notice by themselves."""
        children = psutil.Process(self.process.pid).children(True)
        self.process.kill()
        self.process.wait()
        servers.until(lambda: not any(map(is_alive, children)))
        self.restart()

    def terminate(self):
        self.process.terminate()
        self.process.wait(120)
        self.restart()

    def kill_child(self):
        children = servers.until(psutil.Process(self.process.pid).children)
        max(children, key=lambda child: child.memory_info().rss).kill()

    def freeze(self):
        parent = psutil.Process(self.process.pid)
        freeze(parent, *parent.children(True))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def freeze(*processes):
    """For longer than a lease, and than Postgres lets a transaction pause."""
    for process in processes:
        process.suspend()
    time.sleep(2.5 * LEASE_SECONDS)
    for process in processes:
        process.resume()


@contextmanager
def embedded_faults(folder, rng):
    settings = {"data": folder, "lease_seconds": LEASE_SECONDS, "port": servers.free_port()}
    with ExitStack() as stack:
        api = Part(stack, lambda: servers.serving(**settings))
        yield api.handle, [api.restart, api.kill_alone, api.kill_child, api.freeze]


@contextmanager
def cluster_faults(folder, rng):
    with ExitStack() as stack:
        new_database, port = stack.enter_context(servers.postgres()), servers.free_port()
        broker = Part(stack, lambda: servers.redis(port))
        settings = {"data": folder, "lease_seconds": LEASE_SECONDS}
        settings |= {"database_url": new_database(), "broker_url": broker.handle}
        apis = [
            Part(stack, lambda port=port: servers.serving(port=port, **settings))
            for port in (servers.free_port(), servers.free_port())
        ]
        workers = [
            Part(stack, lambda: servers.working(apis[0].handle, OMP_NUM_THREADS="1"))
            for _ in range(2)
        ]

        def strike(parts, harm):
            return lambda: [harm(part) for part in rng.sample(parts, rng.randint(1, 2))]

        def redis():
            return Redis.from_url(broker.handle)

        harms = Part.restart, Part.terminate, Part.freeze
        faults = [strike(workers, harm) for harm in (*harms, Part.kill_child)]
        faults += [strike(apis, harm) for harm in harms]
        faults += [broker.restart, lambda: redis().flushall(), new_database.crash]
        faults += [lambda: freeze(psutil.Process(redis().info()["process_id"]))]
        yield apis[0].handle, faults


def held_shards(database):
    """Those on their first try, so that no shard is struck until its job gives up."""
    try:
        with database.read() as session:
            held = Shard.leased_until > Now(), Shard.answer.is_(None), Shard.strikes == 1
            return session.query(Shard).filter(*held).count()
    except OperationalError:
        return 0


def counts(claims):
    return claims["histogram"], sorted(trigger["hits"] for trigger in claims["triggers"])


@pytest.mark.parametrize("installation", [embedded_faults, cluster_faults])
def test_every_accepted_job_ends_in_one_certificate_that_replays(
    installation, tiny, tmp_path, pytestconfig
):
    rng = random.Random(pytestconfig.getoption("fault_seed"))
    with installation(tmp_path, rng) as (api, faults), Client(api.url, servers.API_KEY) as client:
        database = Database(Settings(**api.settings))
        fields = upload_tiny(client, tiny) | {"noise_std": 0.3, "samples": SAMPLES}
        jobs, to_come, struck = [], [], 0

        def is_busy():
            if client.job(jobs[-1]).finished_at:
                jobs.append(client.submit(CertifyWatermark(**fields)).id)
            return held_shards(database)

        while struck < len(faults) or len(jobs) < pytestconfig.getoption("fault_jobs"):
            jobs.append(client.submit(CertifyWatermark(**fields)).id)
            to_come = to_come or rng.sample(faults, len(faults))
            servers.until(is_busy)
            time.sleep(rng.uniform(0, 0.3))
            to_come.pop()()
            struck += 1

        ended = [client.wait(job, timeout=900) for job in jobs]
        assert [(job.status, job.error) for job in ended] == [("succeeded", None)] * len(jobs)
        for job in ended:
            checked = check_certificate(client.envelope(job.certificate), client.public_keys())
            stated = checked.statement.predicate
            replay = CertifyWatermark(**fields, seed=stated["seed"], sampler=stated["sampler"])
            assert counts(client.wait(client.submit(replay).id).result) == counts(stated)
        with database.read() as session:
            assert sorted(row.job_id for row in session.query(Certificate)) == sorted(jobs)
            assert session.query(Job).filter_by(kind="certify_watermark").count() == 2 * len(jobs)
            assert session.query(Shard).count() == 0
        print(f"{len(jobs)} jobs and {struck} faults")
