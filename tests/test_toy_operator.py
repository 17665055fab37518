"""An operator works from its record and a line in a reader's table.

The test adds scaling to unit length to a copy of the source, and runs this file there as a script.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.jobs import certify_watermark
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.watermark import CertifyWatermark
from support.extending import ROOT, extended_copy
from support.local_jobs import LocalInputs, run_job
from support.onnx_text import save_onnx

LINES = [
    (
        "core/certmark_core/graph/operators.py",
        "OPERATORS: dict[str, Operator] = {",
        '    "unit": Operator(torch.nn.functional.normalize, along_dim),',
    ),
    (
        "core/certmark_core/models/onnx/translate.py",
        "TRANSLATIONS = ",
        'TRANSLATIONS["LpNormalization"] = lambda c, x, *, axis: c.trace.add("unit", x, dim=axis)',
    ),
]


def unit_length_model(folder, axis):
    rng = np.random.default_rng(0)
    body = f"h = MatMul(x, a) s = LpNormalization<axis = {axis}>(h) "
    weights = {"a": rng.normal(size=(6, 8)), "b": rng.normal(size=(8, 10))}
    return save_onnx(folder / f"{axis}.onnx", body + "y = MatMul(s, b)", 6, **weights)


@pytest.mark.slow
def test_a_toy_operator_is_read_and_certified(tmp_path):
    with pytest.raises(InputError, match="not supported: LpNormalization"):
        LocalInputs(tmp_path).add_model(unit_length_model(tmp_path, 1))

    source = extended_copy(tmp_path / "copy", "operator", LINES)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([source, str(ROOT / "tests")])}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)


def check_unit_length(folder):
    path, x = (
        unit_length_model(folder, 1),
        np.random.default_rng(1).normal(size=(20, 6)).astype("f"),
    )
    (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.savez(folder / "triggers.npz", x=x, y=wanted.argmax(1))
    inputs = LocalInputs(folder).add_model(path).add_dataset("triggers", folder / "triggers.npz")
    found = logits(inputs.model("model").graph, torch.from_numpy(x))
    np.testing.assert_allclose(found, wanted, atol=1e-4)  # Float32 sums in another order.

    def certify(**fields):
        spec = CertifyWatermark(model="m", triggers="t", **fields)
        return run_job(certify_watermark.KIND, spec, inputs)

    outcome = certify(noise_std=0.001, samples=100)
    assert (outcome.result.trigger_accuracy, outcome.draft.claims["noise"]) == (1, "mollifier")
    assert outcome.result.median_radius > 0
    assert certify(method="approximate").result.median_radius > 0
    # No table of bounds covers it, and the record's axes keep it off the batch.
    with pytest.raises(InputError, match="no rule for: unit"):
        certify(method="interval")
    with pytest.raises(InputError, match="its unit acts across the batch"):
        inputs.add_model(unit_length_model(folder, 0))


if __name__ == "__main__":
    check_unit_length(Path(sys.argv[1]))
