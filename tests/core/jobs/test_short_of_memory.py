"""Jobs on a stand-in GPU that has a fraction of the memory that their batches take."""

import numpy as np
import pytest
import torch

from certmark_core.jobs.certify_watermark import per_trigger
from certmark_core.models.read_model import read_model
from certmark_core.robustness import marking_cost
from support.fake_cuda import fake_cuda
from support.model_files import codes
from support.small_jobs import assert_alike, run_on, small_project

pytestmark = pytest.mark.slow

ROWS = 64
MARK = {"triggers": "t"}
ONE_STEP = {"dataset": "d", "epochs": 1, "batch_size": ROWS, "seed": 0, "optimizer": "sgd"}
FROZEN = ONE_STEP | {"freeze_buffers": True}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(per_trigger, "units_per_shard", lambda _: ROWS)  # However slow the machine.
    # Measuring a mark's cost takes more memory than training, which would then never run short.
    monkeypatch.setattr(marking_cost, "_MOST_ROWS", 0)
    project = small_project(tmp_path, "wide", ROWS)
    project.fingerprints.serial = 1
    # Equal triggers share the passes of an interval search, which keeps it short.
    data, rows = project.dataset("triggers"), np.arange(ROWS) // 27
    np.savez(path := tmp_path / "triggers.npz", x=data.x[rows], y=data.y[rows])
    return project.add_dataset("triggers", path)


def short_of_memory(project, kind, **fields):
    """The outcome with a quarter of the memory that the job takes, and then the one with enough."""
    with fake_cuda() as card:
        expected = run_on("cuda", project, kind, **fields)
    with fake_cuda(card.peak / 4) as card:
        found = run_on("cuda", project, kind, **fields)
    assert card.refusals
    return found, expected


def tensors(outcome):
    product = outcome.products["model"]
    return read_model(product.files, product.options).graph.tensors


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("certify_watermark", MARK | {"method": "interval"}),
        ("certify_watermark", MARK | {"method": "approximate"}),
        ("embed", MARK | FROZEN),
        ("train_robust", FROZEN | {"recipe": "at", "attack_steps": 1, "epsilon": 0.01}),
        ("attack", MARK | FROZEN | {"attack": "distill_soft"}),
        ("attack", MARK | {"attack": "gradient", "radius": 0.01, "iterations": 2}),
        ("fingerprint", MARK | FROZEN | {"strength": 0.3, "recipient": "someone"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_gives_what_it_gives_with_enough_memory(project, kind, fields):
    found, expected = short_of_memory(project, kind, **fields)
    assert_alike(found.result, expected.result)
    if expected.products:
        torch.testing.assert_close(tensors(found), tensors(expected))


def test_a_marks_cost_is_what_it_is_with_enough_memory(project, monkeypatch):
    monkeypatch.setattr(marking_cost, "_MOST_ROWS", ROWS)
    found, expected = short_of_memory(project, "embed", **MARK | FROZEN)
    assert found.result.input_cost == expected.result.input_cost is not None


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("embed", MARK),
        ("train_robust", {"recipe": "plain"}),
        ("attack", MARK),
        ("fingerprint", {"strength": 0.3, "recipient": "someone"}),
    ],
)
def test_a_result_says_if_batch_norm_saw_only_parts_of_a_batch(project, kind, fields):
    found, expected = short_of_memory(project, kind, **ONE_STEP | fields)
    assert codes(found.result.warnings) - codes(expected.result.warnings) >= {"batch_norm_split"}
