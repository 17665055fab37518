"""Run the benchmarks one after another, on an idle machine, and print their figures as JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import certmark
from benchmarks import bounds, reading, sampling, watermarking


def _served(measure: Callable[[certmark.Client], object]) -> object:
    with tempfile.TemporaryDirectory() as folder, certmark.embedded(folder) as client:
        return measure(client)


def _demo() -> object:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "certmark", "demo"], check=True, capture_output=True)
    return {"seconds": time.perf_counter() - start}


BENCHMARKS: dict[str, Callable[[], object]] = {
    "sampling": partial(_served, sampling.measure),
    "demo": _demo,
    "reading": reading.measure,
    "bounds": bounds.measure,
    "auto": partial(_served, watermarking.auto_noise),
    "mnist": partial(_served, watermarking.mnist),
    "cifar10": partial(_served, watermarking.cifar10),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    for name in parser.parse_args().only:
        print(json.dumps({name: BENCHMARKS[name]()}, indent=2), flush=True)
