"""Record a data folder whose jobs are stopped at each sort of step that they have.

`python record.py stop FOLDER` makes it, with the version of certmark on the path.
`python record.py finish FOLDER` upgrades it, lets a worker end the jobs, and prints their ends.

Each archive here holds such a folder, and as `ends.json` what the code of format 2 made of a copy.
Never change a recorded one.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sqlalchemy import select

import certmark
from certmark_core.schemas.jobs import parse_spec
from certmark_store import api_keys, jobs, queue
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Job, Shard
from certmark_worker.loop import Worker


def requests(client, scratch):
    rng, y = np.random.default_rng(0), np.arange(24) % 4
    eye, zeros = np.eye(4, dtype="f"), np.zeros(4, "f")
    mixing = np.vstack([eye, rng.normal(size=(8, 4))]).astype("f")
    last = np.hstack([eye, 0.15 * rng.normal(size=(4, 8))]).astype("f")
    tensors = {"fc1.weight": mixing, "fc1.bias": np.zeros(12, "f")}
    save_file(tensors | {"fc2.weight": last, "fc2.bias": zeros}, scratch / "model.safetensors")
    np.savez(scratch / "data.npz", x=(0.5 * eye[y] + rng.uniform(0, 0.4, (24, 4))).astype("f"), y=y)
    options = certmark.ModelOptions(architecture="mlp")
    model = client.upload_model(scratch / "model.safetensors", options).id
    data = client.upload_dataset(scratch / "data.npz").id
    secret = client.make_triggers(model=model, scheme="pattern").result.dataset
    marked = {"model": model, "triggers": data}
    cited = client.certify_watermark(**marked, noise_std=0.2, samples=100).certificate
    training = {"dataset": data, "epochs": 1, "batch_size": 12, "seed": 0}
    return [
        {"kind": "certify_watermark", **marked, "samples": 100},
        {"kind": "certify_watermark", **marked, "method": "interval"},
        {"kind": "certify_watermark", **marked, "method": "approximate"},
        {"kind": "certify_inputs", "model": model, "dataset": data, "epsilon": 0.2, "exact": 30},
        {"kind": "inspect", "model": model, "dataset": data},
        {"kind": "verify_ownership", "model": model, "triggers": secret, "certificate": cited},
        {"kind": "embed", **marked, **training},
        {"kind": "embed", **marked, **training, "new_head": True},
        {"kind": "train_robust", "architecture": "mlp", **training},
        {"kind": "attack", **marked, **training, "certificate": cited},
        {"kind": "attack", **marked, "attack": "prune", "sparsity": [0.2, 0.6]},
        {"kind": "attack", **marked, "attack": "gradient", "radius": 0.5, "iterations": 4},
    ]


def sort_of_step(store, job):
    """The names in the job's stored shards and answers. Empty once it has none."""
    with store.database.read() as session:
        shards = session.scalars(select(Shard).filter_by(job_id=job)).all()
    parts = [part for shard in shards for part in (shard.payload or {}, shard.answer or {})]
    parts += [answer for part in parts for answer in part.get("answers", ())]
    return frozenset((name, value is None) for part in parts for name, value in part.items())


def stop(folder):
    with tempfile.TemporaryDirectory() as scratch, certmark.embedded(folder) as client:
        specs = [parse_spec(fields) for fields in requests(client, Path(scratch))]
    worker, seen = Worker(store := Store.open(Settings(data=folder))), set()

    def stopped_at_a_new_step(spec):
        with store.database.write() as session:
            job = jobs.enqueue(session, api_keys.ensure_project(session), spec).id
        while claim := queue.claim(store.database, queue.Claimant(["cpu"]), 600, only=job):
            worker._settle(claim)
            step = sort_of_step(store, job)
            news = {spec, (spec.kind, getattr(spec, "method", None), step)} - seen
            if step and news:
                seen.update(news)
                return True
        with store.database.write() as session:
            ended = session.get_one(Job, job)
            assert ended.error is None, ended.error
            session.delete(ended)
        return False

    for spec in specs:
        while stopped_at_a_new_step(spec):
            pass
    worker.stop()
    store.database.engine.dispose()


def finish(folder):
    store = Store.open(Settings(data=folder))
    store.database.migrate()
    with store.database.read() as session:
        live = session.scalars(select(Job.id).where(Job.status.in_(jobs.LIVE))).all()
    worker = Worker(store)
    while worker.work():
        pass
    with store.database.read() as session:
        ended = [session.get_one(Job, job) for job in live]
        print(json.dumps({job.id: end_of(job) for job in ended}))


def end_of(job):
    result = job.ending["result"] if job.ending else job.result or {}
    if job.kind in ("embed", "train_robust", "attack"):
        result = result | {"model": bool(result.get("model"))}  # Its id is random.
    return {"kind": job.kind, "status": job.status, "error": job.error, "result": result}


if __name__ == "__main__":
    {"stop": stop, "finish": finish}[sys.argv[1]](Path(sys.argv[2]))
