"""instance.py MODEL PROPERTY [RESULTS TIMEOUT]: settle one instance, as VNN-COMP asks for it.

Without the last two arguments it only reads the instance.
"""

import sys
import time
from decimal import Decimal
from pathlib import Path

import psutil

from certmark_core.jobs.certify_property.in_process import open_model, open_property, settle
from certmark_core.jobs.certify_property.posing import Verifier
from certmark_core.schemas.errors import InputError
from certmark_worker.devices import usable_devices

# The timeout runs from the start of the process to its end.
_EXIT_SECONDS = 1.0


def assignment(letter: str, values: list[float]) -> list[str]:
    """Exact decimals, so that an input at the very end of its range stays inside it."""
    return [f"({letter}_{at} {Decimal(value):f})" for at, value in enumerate(values)]


def answer(verifier: Verifier, property_file: Path, deadline: float) -> str:
    settled = settle(verifier, open_property(property_file), deadline - time.time())
    if settled.x is not None:
        x, y = settled.x.flatten().tolist(), verifier.outputs(settled.x)
        return "sat\n(" + "\n ".join(assignment("X", x) + assignment("Y", y)) + ")"
    if settled.status == "holds":
        return "unsat"
    return "timeout" if time.time() >= deadline else "unknown"


def main(model: str, property_file: str, results: str = "", timeout: str = "") -> None:
    if results:
        Path(results).write_text("error\n")  # It stays if anything below fails.
    verifier = open_model(Path(model), usable_devices("auto")[0])
    if results:
        deadline = psutil.Process().create_time() + float(timeout) - _EXIT_SECONDS
        Path(results).write_text(answer(verifier, Path(property_file), deadline) + "\n")
    else:
        graph = verifier.model.graph
        open_property(Path(property_file)).require_fit(graph.input_shape, graph.classes)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
