"""Every accepted job of every kind ends once, with an undisturbed result, whatever fails meanwhile.

Each fault strikes while a shard is in hand. `--fault-jobs 200` is the long form, and `--fault-seed`
changes the order of the faults, their victims and their timing.
"""

import random
import time
from contextlib import ExitStack, contextmanager
from typing import get_args

import numpy as np
import psutil
import pytest
from redis import Redis
from safetensors.numpy import save_file
from sqlalchemy.exc import OperationalError

from certmark import Client, check_certificate
from certmark_core.claims.registry import BY_JOB, CERTIFICATES
from certmark_core.schemas.jobs import AnyJobSpec, parse_spec
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Certificate, Job, Now, Shard
from support import servers
from support.properties import save_property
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


class SmallTmpdir:
    """Each server that runs `under` it has a TMPDIR of its own, which can be filled."""

    def __init__(self, folder):
        (folder := folder / "tmp").mkdir()
        self._folder = folder
        self.under = [*servers.with_disk(folder, "4m"), "env", f"TMPDIR={folder}"]

    def fill(self, *parts):
        def is_mounted(part):
            return (
                psutil.Process(part.process.pid).cmdline()[: len(servers.CERTMARK)]
                == servers.CERTMARK
            )

        servers.until(lambda: all(map(is_mounted, parts)))
        fillers = [servers.seen_by(part.process, self._folder) / "filler" for part in parts]
        for filler in fillers:
            servers.fill(filler)
        time.sleep(2.5 * LEASE_SECONDS)
        for filler in fillers:
            filler.unlink()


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
        tmpdir = SmallTmpdir(folder)
        api = Part(stack, lambda: servers.serving(under=tmpdir.under, **settings))
        faults = [api.restart, api.kill_alone, api.kill_child, api.freeze]
        yield api.handle, [*faults, lambda: tmpdir.fill(api)]


@contextmanager
def cluster_faults(folder, rng):
    with ExitStack() as stack:
        new_database, port = stack.enter_context(servers.postgres()), servers.free_port()
        broker = Part(stack, lambda: servers.redis(port))
        settings = {"data": folder, "lease_seconds": LEASE_SECONDS}
        settings |= {"database_url": new_database(), "broker_url": broker.handle}
        under = (tmpdir := SmallTmpdir(folder)).under
        apis = [
            Part(stack, lambda port=port: servers.serving(port=port, under=under, **settings))
            for port in (servers.free_port(), servers.free_port())
        ]
        workers = [
            Part(stack, lambda: servers.working(apis[0].handle, None, under, OMP_NUM_THREADS="1"))
            for _ in range(2)
        ]

        def strike(parts, harm):
            return lambda: [harm(part) for part in rng.sample(parts, rng.randint(1, 2))]

        def redis():
            return Redis.from_url(broker.handle)

        def read_only():
            with new_database.read_only():
                time.sleep(2.5 * LEASE_SECONDS)

        harms = Part.restart, Part.terminate, Part.freeze
        faults = [strike(workers, harm) for harm in (*harms, Part.kill_child)]
        faults += [strike(apis, harm) for harm in harms]
        faults += [broker.restart, lambda: redis().flushall(), new_database.crash]
        faults += [lambda: freeze(psutil.Process(redis().info()["process_id"]))]
        yield apis[0].handle, [*faults, read_only, lambda: tmpdir.fill(*apis, *workers)]


def can_strike(database):
    """A shard is in hand, and none has been struck so often that its job might give up."""
    try:
        with database.read() as session:
            unanswered = session.query(Shard).filter(Shard.answer.is_(None))
            is_held = unanswered.filter(Shard.leased_until > Now()).count()
            return is_held and not unanswered.filter(Shard.strikes > 2).count()
    except OperationalError:
        return False


def other_kinds(client, tiny, folder):
    """A request for each kind of job but `certify_watermark`."""
    model, data = upload_tiny(client, tiny).values()
    originals = []
    for seed in range(2):
        weights = np.random.default_rng(seed).normal(size=(300, 300)).astype(np.float32)
        save_file({"weight": weights}, folder / "bare.safetensors")
        originals.append(client.upload_tensors(folder / "bare.safetensors").id)
    copy = client.fingerprint(model=originals[0], recipient="first").result.model
    triggers = client.make_triggers(model=model).result.dataset
    proof = {"model": model, "dataset": data, "epsilon": 0.35}
    certificate = client.certify_inputs(**proof).certificate
    training = {"model": model, "dataset": data, "epochs": 40, "batch_size": 8, "seed": 1}
    asked = save_property(folder / "p.vnnlib", [(0.6, 1)] + [(0, 0.5)] * 3, 4, "(>= Y_1 Y_0)")
    probes = np.random.default_rng(0).random((200, 4), np.float32)
    np.savez(folder / "probes.npz", x=probes, y=probes.argmax(1))
    waved = {"model": model, "probes": client.upload_dataset(folder / "probes.npz").id}
    requests = {
        "mark_scores": waved,
        "verify_scores": {"model": model, "mark": client.mark_scores(**waved).result.mark},
        "make_triggers": {"model": model},
        "embed": training | {"triggers": triggers, "recipe": "noise"},
        "attack": training | {"triggers": triggers},
        "train_robust": training | {"recipe": "ibp"},
        "verify_ownership": {"model": model, "triggers": triggers},
        "certify_inputs": proof | {"attack": "none", "exact": 60},
        "certify_property": {"model": model, "property": client.upload_property(asked).id},
        "inspect": {"model": model, "dataset": data},
        "recheck": {"model": model, "dataset": data, "certificate": certificate},
        "fingerprint": {"model": originals[1], "recipient": "another"},
        "certify_fingerprint": {"model": copy},
        "trace": {"model": copy, "original": originals[0]},
    }
    assert len(requests) + 1 == len(get_args(AnyJobSpec))
    return [parse_spec(fields | {"kind": kind}) for kind, fields in requests.items()]


def gist(client, job):
    """What two runs of one request share. Ids, counts of earlier jobs and secrets differ."""
    result = dict(job.result)
    if job.kind == "make_triggers":
        triggers = client.dataset(result["dataset"])
        return triggers.labels, triggers.count
    if job.kind == "mark_scores":
        return result["frequency"], result["classes"], client.dataset(result["mark"]).count
    if job.kind == "fingerprint":
        return client.certify_fingerprint(model=result["model"]).result.radius > 0
    if job.kind == "certify_property":
        del result["seconds"]
    if job.kind in ("embed", "attack", "train_robust"):
        result["model"] = client.model(result["model"]).sha256
    return result | dict.fromkeys(BY_JOB[job.kind].job_counts if job.kind in BY_JOB else ())


def counts(claims):
    return claims["histogram"], sorted(trigger["hits"] for trigger in claims["triggers"])


@pytest.mark.parametrize("installation", [embedded_faults, cluster_faults])
def test_every_accepted_job_ends_once_and_as_it_would_undisturbed(
    installation, tiny, tmp_path, pytestconfig
):
    rng = random.Random(pytestconfig.getoption("fault_seed"))
    with installation(tmp_path, rng) as (api, faults), Client(api.url, servers.API_KEY) as client:
        database = Database(Settings(**api.settings))
        fields = upload_tiny(client, tiny) | {"noise_std": 0.3, "samples": SAMPLES}
        requests = other_kinds(client, tiny, tmp_path)
        jobs, others, to_come, struck = [], [], [], 0

        def is_busy():
            if client.job(jobs[-1]).finished_at:
                jobs.append(client.submit(CertifyWatermark(**fields)).id)
            return can_strike(database)

        while struck < len(faults) or len(jobs + others) < pytestconfig.getoption("fault_jobs"):
            jobs.append(client.submit(CertifyWatermark(**fields)).id)
            to_come = to_come or rng.sample(faults, len(faults))
            servers.until(is_busy)
            for _ in range(3):
                others.append(client.submit(requests[len(others) % len(requests)]).id)
            time.sleep(rng.uniform(0, 0.3))
            to_come.pop()()
            struck += 1

        ended = [client.wait(job, timeout=900) for job in jobs + others]
        assert [(job.status, job.error) for job in ended] == [("succeeded", None)] * len(ended)
        calm = {each.kind: gist(client, client.wait(client.submit(each).id)) for each in requests}
        for job in ended[len(jobs) :]:
            assert gist(client, job) == calm[job.kind]
        numbers = sorted(job.result["mark_number"] for job in client.jobs(kind="mark_scores"))
        assert numbers == list(range(1, len(numbers) + 1))
        for job in ended[: len(jobs)]:
            checked = check_certificate(client.envelope(job.certificate), client.public_keys())
            stated = checked.statement.predicate
            replay = CertifyWatermark(**fields, seed=stated["seed"], sampler=stated["sampler"])
            assert counts(client.wait(client.submit(replay).id).result) == counts(stated)
        with database.read() as session:
            certified = {row.job_id for row in session.query(Certificate)}
            assert certified >= {job.id for job in ended if job.kind in CERTIFICATES}
            assert session.query(Job).filter_by(kind="certify_watermark").count() == 2 * len(jobs)
            assert session.query(Shard).count() == 0
        print(f"{len(ended)} jobs and {struck} faults")
