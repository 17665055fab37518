"""What the second opinion adds to a verdict on `robust`, in each format that has a runtime."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tests.support.local_jobs import LocalInputs

from benchmarks.figures import Figure, seconds
from benchmarks.jobs import TRIGGERS
from benchmarks.workloads import DEVICE, NOISES, Workload, plain_module, workload
from certmark_core.jobs.certify_watermark import sampling
from certmark_core.jobs.second_opinion import SecondOpinion

_RUNS = 7
_STEPS = (
    (SecondOpinion, "__init__"),
    (SecondOpinion, "answers"),
    (SecondOpinion, "require_same_weights"),
    (sampling, "require_runtime_agrees"),
)


class _Stopwatch:
    """The `total` seconds inside the functions that it wraps, which may call each other."""

    def __init__(self) -> None:
        self.total, self._depth = 0.0, 0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **named: Any) -> Any:
            start, self._depth = time.perf_counter(), self._depth + 1
            result = function(*arguments, **named)
            self._depth -= 1
            self.total += 0 if self._depth else time.perf_counter() - start
            return result

        return timed


def _added(work: Workload) -> float:
    """The time in the second opinion, as a percentage of the rest of one job."""

    def verdict() -> None:
        result = work.job(**NOISES["l2"], require={"radius": 0.5, "accuracy": 0.9})
        assert result.verdict == "pass"

    watch = _Stopwatch()
    with ExitStack() as stack:
        for owner, name in _STEPS:
            stack.enter_context(patch.object(owner, name, watch.around(getattr(owner, name))))
        whole = seconds(verdict)
    return 100 * watch.total / (whole - watch.total)


def measure(folder: Path) -> Iterator[Figure]:
    bare = workload("cnn", folder, TRIGGERS)
    module, shape, _ = plain_module("cnn")
    program = torch.export.export(
        module.eval(), (torch.zeros(2, *shape),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    torch.export.save(program, folder / "robust.pt2")
    torch.onnx.export(program, f=folder / "robust.onnx", external_data=False, verbose=False)
    for name in ("robust.onnx", "robust.pt2"):
        inputs = LocalInputs(folder, device=DEVICE).add_model(folder / name)
        work = replace(bare, inputs=inputs.add_dataset("triggers", TRIGGERS))
        runs = [_added(work) for _ in range(1 + _RUNS)][1:]  # The first loads the runtime.
        title = f"The second opinion adds, for {name}"
        yield Figure(title, statistics.median(runs), "%", at_most=10, runs={"each": runs})
