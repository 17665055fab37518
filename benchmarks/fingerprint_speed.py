"""How long fingerprints take and how much memory they need, through a real server."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

import certmark
from benchmarks.figures import Figure, interleaved, ratio, seconds
from certmark_core.schemas.files import file_sha256

_SIDE = 2048
_MATRIX_BYTES = 4 * _SIDE**2


def _write(folder: Path, shards: int, matrices: int) -> Path:
    """A Hugging Face folder of float32 weights, with so many matrices in each shard."""
    folder.mkdir()
    places = {}
    for shard in range(shards):
        tensors = {f"{shard}.{at}.weight": torch.randn(_SIDE, _SIDE) / 50 for at in range(matrices)}
        save_file(tensors, folder / (name := f"model-{shard}.safetensors"))
        places |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _copy_and_hash(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        file_sha256(shutil.copyfile(path, copy := model.with_name("copy")))
        copy.unlink()


def _fingerprint(client: certmark.Client, original: str) -> str:
    return str(client.fingerprint(model=original, recipient="someone").result.model)


def _peak_bytes() -> int:
    """Of the embedded worker, on Linux."""
    statuses = (
        Path(f"/proc/{each.pid}/status").read_text() for each in psutil.Process().children()
    )
    return max(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses)


def _timed(client: certmark.Client, model: Path) -> dict[str, list[float]]:
    original = client.upload_tensors(model).id
    copies = [_fingerprint(client, original)]
    runs = interleaved(
        {
            "copy and hash": partial(_copy_and_hash, model),
            "fingerprint": lambda: copies.append(_fingerprint(client, original)),
        },
        runs=3,
    )
    runs["certify"] = [seconds(partial(client.certify_fingerprint, model=copies[0]))]
    for copy in copies:
        client.delete(client.model(copy), force=True)
    return runs


def measure(folder: Path) -> Iterator[Figure]:
    with certmark.embedded(folder / "service") as client:
        small, large = (_timed(client, _write(folder / str(n), 1, n)) for n in (6, 60))
    for runs, count in ((small, 6), (large, 60)):
        size = f"{count * _MATRIX_BYTES / 1e6:,.0f} MB"
        name = f"fingerprint, {size}: time beside copying and hashing"
        yield ratio(name, runs, "fingerprint", "copy and hash", at_most=5)
        yield Figure(f"fingerprint, {size}", sorted(runs["fingerprint"])[1], "s")
        yield Figure(f"certify_fingerprint, {size}", runs["certify"][0], "s")
    both = {"large": large["fingerprint"], "small": small["fingerprint"]}
    yield ratio("fingerprint, ten times the weights: time", both, "large", "small", at_most=12)
    shutil.rmtree(folder / "service")

    with certmark.embedded(folder / "service") as client:
        original, made, traced = client.upload_tensors(folder / "6").id, [], []
        for count in (10, 100):
            while len(made) < count:
                copies: list[str] = []
                made.append(seconds(lambda c=copies: c.append(_fingerprint(client, original))))
                if len(made) == 1:
                    suspect = copies[0]
                else:
                    client.delete(client.model(copies[0]))
            traced.append(seconds(partial(client.trace, model=suspect, original=original)))
    growth = sum(made) / sum(made[1:11])
    yield Figure("fingerprint, ten times the recipients: time", growth, "×", at_most=12)
    yield Figure("trace, ten times the recipients: time", traced[1] / traced[0], "×", at_most=12)
    yield Figure("trace, 100 MB and 100 recipients", traced[1], "s")
    shutil.rmtree(folder / "service")

    with certmark.embedded(folder / "service") as client:
        original = client.upload_tensors(_write(folder / "sharded", 3, 60)).id
        copy = _fingerprint(client, original)
        client.certify_fingerprint(model=copy)
        client.trace(model=copy, original=original)
        peak = _peak_bytes() / 1e6
    yield Figure(
        "3 GB in three shards, marked, certified and traced: peak memory", peak, "MB", at_most=1500
    )
