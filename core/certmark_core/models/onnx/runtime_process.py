"""ONNX Runtime's sessions, and a child process that runs a file which only the runtime understands.

Nothing tells beforehand what such a file will cost, or whether it will crash the runtime. So it
runs apart from the worker, and is ended at a limit. The child loads no PyTorch.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

NAME = f"ONNX Runtime {onnxruntime.__version__}"

MOST_SECONDS = 600
# Beyond a few copies of the file.
MOST_BYTES = 2 * 2**30

_COPIES = 4
_FATAL_ONLY = 4
_LEVELS = onnxruntime.GraphOptimizationLevel
_TENSORS_FILE = "session.optimized_model_external_initializers_file_name"
_TICK_SECONDS = 0.02
_MODEL, _INPUTS, _ANSWERS = "run.onnx", "run.npz", "run.json"


class RunFailedError(Exception):
    """The text says why, and can follow a colon."""


def new_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    """With the default optimisations, as a server has it."""
    return _session(model, _options(threads))


def plain_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    """It runs the nodes as they stand."""
    options = _options(threads)
    options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    return _session(model, options)


def saving_session(model: bytes, path: Path, with_layouts: bool) -> onnxruntime.InferenceSession:
    """It saves the graph that it runs at `path`, with its tensors in a file beside it.

    Without `with_layouts`, it is the graph for a processor that has no layout of its own.
    """
    options = _options(1)
    if not with_layouts:
        options.graph_optimization_level = _LEVELS.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(_TENSORS_FILE, f"{path.name}.data")
    return _session(model, options)


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return options


def _session(model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], read_config_from_model=0
    )


def run_apart(
    model: bytes,
    rows: Sequence[Sequence[NDArray[Any]]],
    copies: int | None,
    label: str | None,
    folder: Path,
) -> list[Any]:
    """Run each row alone, in a batch of its own `copies`, or with None in no batch.

    A row has an array for each of the model's inputs, in their order.

    The answer is the output named `label`. Without that it is a single output as a float, or else
    the class with the best score, which is None after a tie.
    """
    (folder / _MODEL).write_bytes(model)
    np.savez(folder / _INPUTS, *(each for row in rows for each in row))
    most = MOST_BYTES + _COPIES * len(model)
    line = [sys.executable, "-P", "-m", __name__, str(folder), json.dumps([copies, label])]
    with psutil.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        try:
            while child.poll() is None:
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    _require_within(child, most)
                    child.wait(_TICK_SECONDS)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    if child.returncode:
        raise RunFailedError("the runtime crashed")
    answers: list[Any] | str = json.loads((folder / _ANSWERS).read_bytes())
    if isinstance(answers, str):
        raise RunFailedError(answers)
    return answers


def _require_within(child: psutil.Process, most_bytes: int) -> None:
    if child.memory_info().rss > most_bytes:
        raise RunFailedError(f"it needs over {most_bytes / 2**30:.1f} GiB of memory")
    if sum(child.cpu_times()[:2]) > MOST_SECONDS:
        raise RunFailedError(f"it needs over {MOST_SECONDS:g} seconds")


def _answers(folder: Path, copies: int | None, label: str | None) -> list[Any]:
    # With one thread, the answers do not hang on the worker's settings.
    session = new_session((folder / _MODEL).read_bytes(), threads=1)
    names, answers = [each.name for each in session.get_inputs()], []
    stored = np.load(folder / _INPUTS)
    for start in range(0, len(stored), len(names)):
        row = (stored[f"arr_{start + at}"] for at in range(len(names)))
        batch = (each if copies is None else np.stack([each] * copies) for each in row)
        (output,) = session.run(label and [label], dict(zip(names, batch, strict=True)))
        first = np.asarray(output).reshape(copies or 1, -1)[0]
        if first.size not in (1, *np.shape(output)) or (label and first.size > 1):
            raise ValueError(f"its output has the shape {np.shape(output)}")
        answers.append(first.item() if label else _best(first.astype(np.float64)))
    return answers


def _best(scores: NDArray[np.float64]) -> int | float | None:
    if np.isnan(scores).any():
        return None
    if len(scores) == 1:
        return float(scores[0])
    return int(scores.argmax()) if (scores == scores.max()).sum() == 1 else None


def _serve(folder: Path, copies: int | None, label: str | None) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    answers: list[Any] | str
    try:
        answers = _answers(folder, copies, label)
    except Exception as error:  # The runtime has error types of its own.
        answers = str(error).strip().partition("\n")[0]
    (folder / _ANSWERS).write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), *json.loads(sys.argv[2]))
