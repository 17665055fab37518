"""The study runs on a folder and an architecture of the user's choice."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments import studies
from experiments.defences import RIVALS
from experiments.rivals.bench import Bench
from sklearn.datasets import load_digits

from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from certmark_core.training.recipe import Task
from support import servers
from support.model_files import Files, mlp, read

pytestmark = pytest.mark.slow


def test_a_study_of_ones_own_covers_every_scheme_method_norm_and_attack(tmp_path):
    digits, data = load_digits(), tmp_path / "digits"
    x, y = (digits.images * 15).astype(np.uint8), digits.target
    data.mkdir()
    np.savez(data / "Train.npz", x=x[:300], y=y[:300])
    np.savez(data / "Test.npz", x=x[300:400], y=y[300:400])
    line = [sys.executable, "-m", "experiments", "--data", data, "--out", tmp_path]
    line += ["--architecture", "mlp", "--epochs", "2", "--samples", "20", "--parts", "radii"]
    subprocess.run(line, cwd=Path(__file__).parents[1], env=servers.environment(), check=True)

    study = json.loads((tmp_path / "digits.json").read_text())
    assert study.keys() == {"content", "noise", "unrelated"}
    for found in study.values():
        assert len({(row["method"], row["norm"]) for row in found["certified"]}) == 5 * 3
        assert found["attacks"].keys() == {"finetune", "distill_hard", "distill_soft"}
    assert "images/digits.png" in (tmp_path / "digits.md").read_text()
    assert (tmp_path / "images" / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_each_rival_finds_its_mark_in_its_own_model_and_not_in_another(tmp_path):
    digits = load_digits()
    np.savez(
        path := tmp_path / "digits.npz", x=(digits.images * 15).astype(np.uint8), y=digits.target
    )
    data = read_dataset([NamedFile(path.name, path)], DatasetOptions())

    def trained(seed):
        graph = read(
            Files(tmp_path).safetensors(mlp(64, 64, 10, seed=seed).state_dict()), architecture="mlp"
        ).graph
        return Bench(graph, data, data, [], 300, torch.device("cpu")).trained(
            graph, Task(graph), 0.01
        )

    owner, other = trained(0), trained(1)
    for name, rival in RIVALS.items():
        marked, test = rival.mark(Bench(owner, data, data, [other], 600, torch.device("cpu")))
        assert (name, test(marked) > 0.95, test(other) < 0.8) == (name, True, True)


def test_a_data_set_that_no_folder_has_comes_through_torchvision(tmp_path):
    """torchvision finds these files where it would have put its download."""
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for part, count in (("train", 3), ("t10k", 2)):
        head = struct.pack(">4I", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(head + bytes([9]) * 784 * count)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, count) + bytes(range(count))
        )
    study = studies.named("mnist", None, tmp_path, is_full=True)
    assert (study.model, np.load(study.train)["y"].tolist()) == (None, [0, 1, 2])
    assert np.array_equal(np.load(study.test)["x"], np.full((2, 28, 28), 9))
