"""Mark, certify, fine-tune and detect DistilBERT, with the service's peak memory."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from tests.support import published, servers

from benchmarks.watermarking import SHARED


@contextmanager
def _watching(pid: int) -> Iterator[list[int]]:
    """The resident bytes of a process and its children together, five times a second."""
    seen, done, root = [0], threading.Event(), psutil.Process(pid)

    def watch() -> None:
        while not done.wait(0.2):
            with suppress(psutil.NoSuchProcess):
                seen.append(sum(p.memory_info().rss for p in (root, *root.children(True))))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield seen
    finally:
        done.set()


def measure() -> dict[str, Any]:
    folder, found = published.distilbert(), {}
    with (
        tempfile.TemporaryDirectory() as data,
        servers.serving(data=data, log_level="warning") as server,
        _watching(server.process.pid) as resident,
    ):
        client = server.client

        def step(name: str, work: Callable[[], Any], *shown: str) -> Any:
            start, before = time.perf_counter(), len(resident)
            done = work()
            found[name] = {field: getattr(done.result, field) for field in shown}
            found[name]["seconds"] = round(time.perf_counter() - start)
            found[name]["peak GB"] = round(max(resident[before - 1 :]) / 1e9, 2)
            print(name, found[name], flush=True)
            return done

        train, test = (
            client.upload_dataset(SHARED / "data" / f"sst2-{part}.csv").id
            for part in ("train", "test")
        )
        made = step("triggers", lambda: client.make_triggers(model=client.upload_model(folder).id))
        triggers = made.result.dataset
        fields = {"dataset": train, "test_dataset": test, "triggers": triggers}
        marked = step(
            "embed",
            lambda: client.embed(model=client.upload_model(folder).id, **fields),
            *("steps", "noise_std", "accuracy_before", "accuracy_after", "trigger_accuracy"),
        ).result.model
        certified = step(
            "certify",
            lambda: client.certify_watermark(
                model=marked, triggers=triggers, require={"ownership_radius": 0.001}
            ),
            *("verdict", "samples", "noise_std", "ownership_radius"),
        )
        tuned = step(
            "attack",
            lambda: client.attack(model=marked, certificate=certified.certificate, **fields),
        ).result
        shown = {"epoch", "test_accuracy", "trigger_accuracy", "distance_l2"}
        found["attack"] |= tuned.steps[-1].model_dump(include=shown)
        step(
            "verify",
            lambda: client.verify_ownership(model=tuned.model, triggers=triggers),
            *("matches", "count", "p_value", "decision"),
        )
    return found
