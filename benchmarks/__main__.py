"""Run the benchmarks one after another, on an idle machine, and print their figures as JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import bounds, reading, sampling


def _sampling() -> object:
    with tempfile.TemporaryDirectory() as folder:
        return sampling.measure(Path(folder))


def _demo() -> object:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "certmark", "demo"], check=True, capture_output=True)
    return {"seconds": time.perf_counter() - start}


BENCHMARKS = {
    "sampling": _sampling,
    "demo": _demo,
    "reading": reading.measure,
    "bounds": bounds.measure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    print(json.dumps({name: BENCHMARKS[name]() for name in parser.parse_args().only}, indent=2))
