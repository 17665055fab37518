"""A certificate's seed gives its counts again, whatever happens to the workers."""

import psutil
import pytest

from certmark import ModelOptions
from certmark_core.schemas.embed import Embed
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Shard
from support import servers

pytestmark = pytest.mark.slow


class Replays:
    def __init__(self, server, watermarked):
        client, options = server.client, ModelOptions(architecture="cnn")
        self.client, self.store = client, Store.open(Settings(**server.settings))
        self.fields = {
            "model": client.upload_model(watermarked / "robust.safetensors", options).id,
            "triggers": client.upload_dataset(watermarked / "triggers.npz").id,
            "noise_std": 0.6,
            "samples": 1200,
        }
        self.signed = client.certificate(client.certify_watermark(**self.fields).certificate)

    def start(self):
        stated = {name: self.signed.predicate[name] for name in ("seed", "sampler")}
        return self.client.submit(CertifyWatermark(**self.fields, **stated)).id

    def shards(self, job):
        with self.store.database.read() as session:
            return session.query(Shard).filter_by(job_id=job, is_advance=False).all()

    def in_hand(self, job):
        return [shard for shard in self.shards(job) if shard.attempt and shard.answer is None]

    def check(self, job):
        job, stated = self.client.wait(job), self.signed.predicate
        assert job.result["histogram"] == stated["histogram"]
        hits = [[trigger["hits"] for trigger in each["triggers"]] for each in (job.result, stated)]
        assert sorted(hits[0]) == hits[1] != hits[0]
        assert (job.result["guarantee"], job.certificate) == ("none", None)


def test_embedded_when_its_worker_is_killed(embedded, watermarked):
    replays = Replays(embedded, watermarked)
    job = replays.start()
    servers.until(lambda: replays.in_hand(job))
    embedded.embedded_worker().kill()
    servers.until(lambda: any(shard.attempt == 2 for shard in replays.shards(job)))
    replays.check(job)


def test_on_the_cluster_with_one_worker_two_and_one_killed(new_cluster, watermarked):
    with new_cluster() as server, servers.working(server) as first:
        replays = Replays(server, watermarked)
        replays.check(replays.start())

        # Celery replaces a pool child that dies.
        job = replays.start()
        servers.until(lambda: replays.in_hand(job))
        children = psutil.Process(first.pid).children()
        max(children, key=lambda child: child.memory_info().rss).kill()
        with servers.working(server, OMP_NUM_THREADS="1") as second:
            replays.check(job)

            def both_at_work():
                job = replays.start()
                servers.until(lambda: replays.in_hand(job))
                while replays.shards(job):
                    if len(replays.in_hand(job)) == 2:
                        return job
                return None

            replays.check(servers.until(both_at_work))
            job = servers.until(both_at_work)
            servers.kill_tree(first)
            replays.check(job)

            second.terminate()
            assert second.wait(60) == 0


def test_training_resumes_from_its_checkpoint_and_gives_the_same_model(embedded, tiny):
    client = embedded.client
    data = client.upload_dataset(tiny / "data.npz").id
    spec = Embed(
        architecture="mlp", dataset=data, triggers=data, recipe="noise", epochs=1500, seed=3
    )
    undisturbed = client.wait(client.submit(spec).id)

    job = client.submit(spec).id
    reached = servers.until(lambda: client.job(job).progress)
    embedded.embedded_worker().kill()
    assert reached <= client.job(job, wait=1).progress < 1
    digests = [
        client.model(each.result["model"]).sha256 for each in (undisturbed, client.wait(job))
    ]
    assert digests[0] == digests[1]
