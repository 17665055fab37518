"""The study runs on a folder and an architecture of the user's choice."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from support import servers

pytestmark = pytest.mark.slow


def test_a_study_of_ones_own_covers_every_scheme_method_norm_and_attack(tmp_path):
    digits, data = load_digits(), tmp_path / "digits"
    x, y = (digits.images * 15).astype(np.uint8), digits.target
    data.mkdir()
    np.savez(data / "Train.npz", x=x[:300], y=y[:300])
    np.savez(data / "Test.npz", x=x[300:400], y=y[300:400])
    line = [sys.executable, "-m", "experiments", "--data", data, "--out", tmp_path]
    line += ["--architecture", "mlp", "--epochs", "2", "--samples", "20"]
    subprocess.run(line, cwd=Path(__file__).parents[1], env=servers.environment(), check=True)

    study = json.loads((tmp_path / "digits.json").read_text())
    assert study.keys() == {"content", "noise", "unrelated"}
    for found in study.values():
        assert len({(row["method"], row["norm"]) for row in found["certified"]}) == 5 * 3
        assert found["attacks"].keys() == {"finetune", "distill_hard", "distill_soft"}
    assert "images/digits.png" in (tmp_path / "digits.md").read_text()
    assert (tmp_path / "images" / "digits.png").read_bytes().startswith(b"\x89PNG")
