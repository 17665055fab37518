"""Run benchmarks one after another on an idle machine, print their figures, and write them as JSON.

With no arguments it fills the speed table. The other benchmarks run only when named.
"""

import argparse
import json
import platform
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import torch
from rich.console import Console
from rich.table import Column, Table

import certmark
from benchmarks import (
    bounds,
    draws,
    fingerprint_speed,
    fingerprints,
    growth,
    jobs,
    lists,
    opinion,
    reading,
    retention,
    service,
    settling,
    smoothed_inputs,
    text,
    tightness,
    turns,
    watermarking,
)
from benchmarks.figures import Figure
from benchmarks.workloads import DEVICE
from certmark_core.jobs.drafting import versions
from certmark_worker.devices import usable_devices

_IDLE_PERCENT = 10


def _served(measure: Callable[[certmark.Client], object]) -> object:
    with tempfile.TemporaryDirectory() as folder, certmark.embedded(folder) as client:
        return measure(client)


# Each gets an empty folder, and gives rows of the speed table.
SPEED: dict[str, Callable[[Path], Iterable[Figure]]] = {
    "verdict": jobs.verdict,
    "opinion": opinion.measure,
    "draws": draws.measure,
    "approximate": jobs.approximate,
    "workers": jobs.workers,
    "server": jobs.server,
    "start": jobs.start,
    "demo": jobs.demo,
    "growth": growth.time,
    "memory": growth.memory,
    "fingerprint": fingerprint_speed.measure,
}

# Each gives anything that JSON can hold.
BENCHMARKS: dict[str, Callable[[], object]] = {
    "reading": reading.measure,
    "bounds": bounds.measure,
    "tightness": tightness.measure,
    "service": service.measure,
    "storage": service.storage,
    "turns": turns.measure,
    "lists": lists.measure,
    "retention": retention.measure,
    "auto": partial(_served, watermarking.auto_noise),
    "mnist": partial(_served, watermarking.mnist),
    "cifar10": partial(_served, watermarking.cifar10),
    "radii": partial(_served, fingerprints.radii),
    "tracing": partial(_served, fingerprints.tracing),
    "answers": partial(_served, fingerprints.answers),
    "hub": partial(_served, fingerprints.hub),
    "properties": settling.beside_the_peer,
    "property-workers": settling.workers,
    "branch": partial(_served, settling.inputs),
    "smoothed-inputs": partial(_served, smoothed_inputs.measure),
    "text": text.measure,
}


def _machine() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{torch.get_num_threads()} cores of {name}"


def _table(figures: Iterable[Figure]) -> Table:
    table = Table("Figure", Column("Measured", justify="right"), "Target", "Met", title=_machine())
    for figure in figures:
        target = met = ""
        if figure.at_least is not None:
            target, met = (
                f"≥ {figure.at_least:g}",
                "yes" if figure.value >= figure.at_least else "NO",
            )
        if figure.at_most is not None:
            target, met = f"≤ {figure.at_most:g}", "yes" if figure.value <= figure.at_most else "NO"
        digits = 0 if figure.value >= 20 else 2
        table.add_row(figure.name, f"{figure.value:,.{digits}f} {figure.unit}", target, met)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SPEED, *BENCHMARKS], default=list(SPEED))
    parser.add_argument("--out", type=Path, default=Path("build/benchmark.json"))
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    usable_devices("auto")  # Turns TF32 off, for the baseline too.

    figures: list[Figure] = []
    loads: dict[str, float] = {}
    found: dict[str, object] = {"machine": _machine(), "versions": versions(), "load before": loads}
    for name in arguments.only:
        # Another program on one core slows the baseline far more than the job, and flatters us.
        loads[name] = load = psutil.cpu_percent(interval=1)
        doubt = (
            f" Do not trust it: the machine is {load:.0f}% busy." if load > _IDLE_PERCENT else ""
        )
        print(f"Measuring {name}.{doubt}", file=sys.stderr, flush=True)
        if name in SPEED:
            with tempfile.TemporaryDirectory() as folder:
                figures += (rows := list(SPEED[name](Path(folder))))
            found[name] = [asdict(row) for row in rows]
        else:
            found[name] = BENCHMARKS[name]()
            print(json.dumps({name: found[name]}, indent=2), flush=True)
        arguments.out.write_text(json.dumps(found, indent=2), encoding="utf-8")
    if figures:
        Console().print(_table(figures))


if __name__ == "__main__":
    main()
