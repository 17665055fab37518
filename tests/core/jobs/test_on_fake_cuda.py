"""Every kind of job, along each of its paths, on a stand-in for a GPU and beside the CPU."""

from copy import copy
from functools import cache, partial
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import stats

from certmark_core.data import layout
from certmark_core.graph.operators import RULES
from certmark_core.jobs import input_shards
from certmark_core.schemas.attack import TRAINING_ATTACKS, AttackName
from certmark_core.schemas.embed import RecipeName
from certmark_core.schemas.inputs import Bounds
from certmark_core.schemas.jobs import AnyJobSpec
from certmark_core.schemas.train_robust import RobustRecipeName
from certmark_core.schemas.watermark import Method
from certmark_core.smoothing import batches
from certmark_core.smoothing.counting import Trial
from support.fake_cuda import DeviceFault, fake_cuda
from support.small_jobs import assert_alike, run_on, small_project

pytestmark = pytest.mark.slow

MARK = {"triggers": "t"}
# Two steps. Adam's first ones follow the signs of gradients, which rounding can flip.
BRIEFLY = {"dataset": "d", "epochs": 1, "batch_size": 8, "seed": 0, "optimizer": "sgd"}
NOISY = MARK | {"noise_std": 0.05, "samples": 40}
BALL = {"dataset": "d", "limit": 4, "epsilon": 0.003, "attack_steps": 2, "restarts": 2}
ROBUST = BRIEFLY | {"epsilon": 0.01, "epochs": 0.5}
VOTED = {"dataset": "d", "limit": 4, "method": "smoothing", "noise_std": 0.05, "samples": 100}
GRADIENT = {"radius": 0.01, "iterations": 2}


def attack(name):
    return BRIEFLY if name in TRAINING_ATTACKS else GRADIENT if name == "gradient" else {"seed": 0}


# For each kind, the settings that make it take another path. `network` and `rows` pick the project.
SAME_AS_A_CPU = {
    "certify_watermark": [
        MARK | {"method": "interval", "norm": "inf", "control": "c", "network": "relu", "rows": 4},
        MARK | {"method": "interval", "parameters": ["gain", "w0"], "rows": 2},
        *(MARK | {"method": "approximate", "norm": norm} for norm in (1, 2, 3, "inf")),
        MARK | {"method": "approximate", "parameters": ["gain", "shift"]},
        MARK | {"method": "approximate", "network": "pt2"},
    ],
    "make_triggers": [{}, {"scheme": "noise", "source": "s", "count": 16, "significance": 0.1}],
    "embed": [
        *(MARK | BRIEFLY | {"recipe": name} for name in get_args(RecipeName)),
        MARK | BRIEFLY | {"noise": "mollifier", "noise_std": 0.01, "freeze_buffers": True},
        MARK | BRIEFLY | {"network": "relu", "new_head": True, "optimizer": "adam", "epochs": 0.5},
        MARK | BRIEFLY | {"model": None, "architecture": "cnn", "recipe": "plain"},
        MARK | BRIEFLY | {"network": "pt2", "optimizer": "adamw"},
    ],
    "attack": [
        *(MARK | {"attack": name} | attack(name) for name in get_args(AttackName)),
        *(MARK | {"attack": "gradient", "norm": norm} | GRADIENT for norm in (1, 3, "inf")),
        MARK | BRIEFLY | {"attack": "extract", "student": "cnn", "labels_only": True},
    ],
    "verify_ownership": [MARK, MARK | {"any_class_order": True}],
    "certify_inputs": [
        *(BALL | {"bounds": name} for name in get_args(Bounds)),
        *(BALL | {"network": "relu", "norm": norm, "epsilon": 0.03} for norm in (1, 2, 3)),
        BALL | {"network": "relu", "search": True, "search_steps": 2, "epsilon": 0.02},
        BALL | {"bounds": "ibp", "attack": "fgsm", "limit": None, "sample": 4},
        BALL | {"network": "tanh", "epsilon": 0.02, "tune_steps": 2},
        BALL | {"network": "relu", "epsilon": 0.1, "unit": "std"},
        BALL | {"network": "half", "arithmetic": "float32"},
        BALL | {"network": "relu", "epsilon": 0.02, "attack": "none", "exact": 60},
        BALL | {"network": "relu", "epsilon": 0.02, "attack": "none", "branch": 60},
        BALL | {"limit": 1, "bounds": "ibp", "epsilon": 0.001, "attack": "none", "branch": 60},
        BALL | {"network": "relu", "epsilon": 0.5, "attack": "none"},  # It tries smaller balls.
        VOTED | {"norm": 2, "epsilon": 0.05},
        VOTED | {"network": "half", "epsilon": 0.01, "require": {"accuracy": 0.25}},
    ],
    "certify_property": [{"property": "p"}, {"property": "p", "network": "tanh"}],
    "train_robust": [
        *(ROBUST | {"recipe": name} for name in ("plain", "at", "ibp", "kw", "c-per+at", "mmr")),
        *(ROBUST | {"recipe": name, "network": "relu"} for name in get_args(RobustRecipeName)),
        ROBUST | {"bounds": "crown", "network": "tanh", "norm": 2, "epsilon": 0.3},
        ROBUST | {"recipe": "i-per+at", "network": "relu", "norm": 1, "epsilon": 0.5},
        ROBUST | {"recipe": "gaussian", "consistency": 0},
    ],
    "inspect": [{}, {"dataset": "d"}],
}
# These need an earlier job, so each has a test of its own below.
IN_A_SEQUENCE = {
    "recheck",
    "fingerprint",
    "certify_fingerprint",
    "trace",
    "mark_scores",
    "verify_scores",
}


def name_of(value):
    if not isinstance(value, dict):
        return None
    usual = [each for fields in (BRIEFLY, NOISY, BALL, ROBUST, GRADIENT) for each in fields.items()]
    return ",".join(f"{key}={each}" for key, each in value.items() if (key, each) not in usual)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    made = cache(partial(small_project, tmp_path_factory.mktemp("projects")))
    return lambda network="residual", rows=16: copy(made(network, rows))


def on_both(project, kind, **fields):
    """The result on the stand-in, and then the CPU's."""
    with fake_cuda() as card:
        there = run_on("cuda", project, kind, **fields).result
    assert card.peak > 0 or kind in ("make_triggers", "certify_fingerprint")
    return there, run_on("cpu", project, kind, **fields).result


def test_no_kind_of_job_is_left_out():
    kinds = {spec.model_fields["kind"].default for spec in get_args(AnyJobSpec)}
    assert kinds == SAME_AS_A_CPU.keys() | IN_A_SEQUENCE


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(kind, fields) for kind, cases in SAME_AS_A_CPU.items() for fields in cases],
    ids=name_of,
)
def test_a_job_gives_what_it_gives_on_a_cpu(project, kind, fields):
    fields = dict(fields)
    chosen = project(**{key: fields.pop(key) for key in ("network", "rows") if key in fields})
    assert_alike(*on_both(chosen, kind, **fields))


@pytest.mark.parametrize(
    "fields",
    [
        *({"method": m} for m in get_args(Method) if m not in ("interval", "approximate")),
        *({"norm": norm, "control": "c"} for norm in (1, 3, "inf")),
        {"parameters": ["w3"], "require": {"accuracy": 0.5, "radius": 0.01}, "stop_early": True},
    ],
    ids=name_of,
)
def test_triggers_hit_as_often_as_under_a_cpus_noise(project, fields):
    there, here = on_both(project(), "certify_watermark", **NOISY | fields)
    assert there.device == "cuda"
    assert 0 < sum(each.hits for each in there.triggers) < len(there.triggers) * there.samples
    for pair in zip(there.triggers, here.triggers, strict=True):
        table = [[t.hits, r.samples - t.hits] for t, r in zip(pair, (there, here), strict=True)]
        assert stats.fisher_exact(table).pvalue > 1e-5


def test_the_pilot_chooses_about_the_noise_that_it_does_on_a_cpu(project):
    there, here = on_both(project("relu"), "certify_watermark", **MARK, samples=100)
    assert 0.5 <= there.noise_std / here.noise_std <= 2


def certified(project, kind, **fields):
    claims = run_on("cpu", project, kind, **fields).draft.claims
    record = {"id": "m", "name": None, "sha256": project.model_sha256("model"), "files": []}
    record["read_as"] = project.model("model").info.model_dump(mode="json")
    known = {"job": "j", "issued_at": 0, "model": record, "datasets": {}}
    project.certificates = {"certificate": claims | known}
    return project


def test_jobs_that_cite_a_certificate(project):
    # So little noise that every draw hits.
    marked = certified(project(), "certify_watermark", **NOISY | {"noise_std": 0.001})
    cited = MARK | {"certificate": "c"}

    there, here = on_both(marked, "verify_ownership", **cited)
    assert there.smoothed.matches == here.smoothed.matches == 16
    assert_alike(*on_both(marked, "attack", **cited, attack="gradient", iterations=2))
    assert_alike(*on_both(marked, "recheck", **cited))
    bounded = certified(project(), "certify_inputs", **BALL, bounds="ibp")
    assert_alike(*on_both(bounded, "recheck", certificate="c", dataset="d"))


def test_inspection_finds_swapped_colours(tmp_path):
    swapped = small_project(tmp_path, rows=200)
    data = swapped.dataset("dataset")
    np.savez(path := tmp_path / "swapped.npz", x=data.x[:, ::-1], y=data.y)
    there, here = on_both(swapped.add_dataset("dataset", path), "inspect", dataset="d")
    assert_alike(there, here)
    assert "channel_order" in {each.code for each in there.warnings}


def test_a_copy_is_repaired_certified_attacked_and_traced(tmp_path):
    owner = small_project(tmp_path)
    asked = MARK | BRIEFLY | {"strength": 0.3, "probes": "p"}
    here, _ = owner.mark(**asked)
    owner.fingerprints.serial, owner.device = 0, torch.device("cuda")
    with fake_cuda():
        there, files = owner.mark(**asked)
    assert_alike(there, here)
    rehearsed = {"recipient": "someone", "test_dataset": "t", "max_accuracy_loss": 1}
    owner.add_dataset("test_dataset", owner.dataset_files("dataset")[0].path)
    assert_alike(*on_both(owner, "fingerprint", **rehearsed))

    owner.use(files, architecture=None)
    assert_alike(*on_both(owner, "certify_fingerprint"))
    for fields in ({"attack": "subtract", "with_key": True}, {"attack": "disguise", "seed": 0}):
        assert_alike(*on_both(owner, "attack", fingerprint=there.fingerprint, **fields))
    [there], [here] = (each.matches for each in on_both(owner, "trace", original="o"))
    assert (there.decision, there.scores.keys()) == ("detected", {*here.scores, "answers"})
    # Three hundred steps of Adam magnify rounding.
    assert there.scores == pytest.approx(here.scores, abs=0.5)


def test_scores_are_marked_and_tested(tmp_path):
    owner = small_project(tmp_path, rows=100)
    assert_alike(*on_both(owner, "mark_scores", probes="p"))
    owner.mark_scores()
    assert_alike(*on_both(owner, "verify_scores", mark="k"))


def labels_left_behind(dataset, rows, shape, device):
    x, labels = layout.examples(dataset, rows, shape, device)
    return x, labels.cpu()


PLANTED = {
    "a tensor on the CPU": (
        lambda patch: patch.setattr(input_shards, "examples", labels_left_behind),
        BALL | {"kind": "certify_inputs", "limit": 2},
    ),
    "to NumPy": (
        lambda patch: patch.setattr(Trial, "margins_at", lambda trial, _: trial.y.numpy()),
        {"kind": "certify_watermark", "method": "interval", "parameters": ["w3"]} | MARK,
    ),
    "generator": (
        lambda patch: patch.setattr(torch, "Generator", lambda *_: torch.default_generator),
        {"kind": "certify_watermark"} | NOISY,
    ),
    "vmap": (
        lambda patch: patch.setattr(batches, "_RULES", RULES),
        {"kind": "certify_watermark"} | NOISY,
    ),
    "Triton": (
        lambda patch: patch.delenv("TORCH_DISABLE_NATIVE_JIT"),
        {"kind": "train_robust", "recipe": "ibp"} | ROBUST,
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_stops_a_job_on_the_stand_in_alone(project, fault):
    plant, request = PLANTED[fault]
    with fake_cuda(), pytest.MonkeyPatch.context() as patch:
        plant(patch)
        with pytest.raises(DeviceFault, match=fault):
            run_on("cuda", project(rows=2), **request)
        assert run_on("cpu", project(rows=2), **request).result
