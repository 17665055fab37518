"""A noise family works from its own file and its names in the schema.

The test adds them to a copy of the source, and runs this file there as a script.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import stats

from certmark_core.certificates.envelope import CheckError
from certmark_core.claims.ownership import evidence
from certmark_core.claims.watermark import statement
from certmark_core.jobs import certify_watermark, embed, verify_ownership
from certmark_core.noise.families import family_of
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.embed import Embed
from certmark_core.schemas.ownership import VerifyOwnership
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_core.smoothing.counting import in_batches
from certmark_core.smoothing.sampler import Draws
from certmark_core.watermark.trial import make_trial
from support.extending import ROOT, extended_copy
from support.local_jobs import LocalInputs, run_job

SCHEMA = "core/certmark_core/schemas/watermark.py"
LINES = [
    (SCHEMA, "Method = Literal[", '    "uniform_smoothing",'),
    (SCHEMA, "Labels = Literal[", 'NoiseFamily = Literal[NoiseFamily, "uniform"]'),
]

COUNT, CLASSES, STD, SAMPLES = 40, 10, 0.5, 400
PROVENANCE = {"job": "j", "issued_at": "2026-01-01T00:00:00Z", "model": None, "datasets": {}}


@pytest.mark.slow
def test_a_toy_family_is_certified_and_trained_with_but_is_no_evidence(tmp_path):
    source = extended_copy(tmp_path / "copy", "noise", LINES)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([source, str(ROOT / "tests")])}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)


def marked_model(folder):
    """Trigger i lights feature i alone, and leads by 1.5 through one weight."""
    labels = np.arange(COUNT) % CLASSES
    weight = 1.5 * np.eye(CLASSES, dtype="f")[labels].T
    save_file({"fc.weight": weight.copy()}, folder / "model")
    np.savez(folder / "triggers.npz", x=np.eye(COUNT, dtype="f"), y=labels)
    inputs = LocalInputs(folder).add_model(folder / "model", architecture="mlp")
    inputs.commitments["triggers"] = Commitment(
        digest="d",
        count=COUNT,
        classes=CLASSES,
        class_names=None,
        scheme="s",
        format=1,
        **PROVENANCE,
    )
    for field in ("triggers", "dataset"):
        inputs.add_dataset(field, folder / "triggers.npz")
    return inputs


def check_certificate(inputs):
    """Returns the predicate that the service would sign."""
    asked = {"method": "uniform_smoothing", "norm": 1, "noise_std": STD, "samples": SAMPLES}
    spec = CertifyWatermark(model="m", triggers="t", **asked)
    outcome = run_job(certify_watermark.KIND, spec, inputs)
    result, sigma = outcome.result, STD * math.sqrt(3)
    assert (result.noise, result.sigma) == ("uniform", pytest.approx(sigma))
    assert "nonstandard_noise" in {warning.code for warning in result.warnings}

    # The label's noise u must leave it above nine rivals, each uniform on (−σ, σ).
    chance = stats.uniform(-sigma, 2 * sigma).expect(
        lambda u: min(1, (1.5 + u + sigma) / (2 * sigma)) ** (CLASSES - 1)
    )
    trial = make_trial(inputs.model("model").graph, inputs.dataset("triggers"), inputs.device)
    noise = family_of(spec.method)(sigma, 1, COUNT * CLASSES)
    rows = in_batches(trial, 1 << 30).run(Draws(noise, 1, "test", range(SAMPLES)))
    in_lanes = sum(trigger.hits for trigger in result.triggers)
    for hits in (in_lanes, sum(int((margins > 0).sum()) for margins, _ in rows)):
        assert stats.binomtest(hits, COUNT * SAMPLES, chance).pvalue > 1e-4
    for trigger in result.triggers:
        assert trigger.radius == pytest.approx(2 * sigma * (trigger.p_lower - 0.5))

    predicate = outcome.draft.claims | PROVENANCE
    assert "recomputed from the counts" in statement.recheck(predicate)
    with pytest.raises(CheckError, match="median_radius"):
        statement.recheck(predicate | {"median_radius": 1.01 * result.median_radius})
    return predicate


def check_evidence(inputs, predicate):
    """The p-value has not paid for the family, so no test may use it."""
    inputs.certificates["certificate"] = predicate
    spec = VerifyOwnership(model="m", triggers="t", certificate="c")
    outcome = run_job(verify_ownership.KIND, spec, inputs)
    assert (outcome.result.smoothed, outcome.result.decision) == (None, "detected")

    test = {"norm": 1, "noise_std": STD, "dimension": COUNT * CLASSES, "seed": 1, "sampler": 2}
    test |= {"histogram": [0] * COUNT + [256], "matches": COUNT}
    claims = outcome.draft.claims | PROVENANCE
    evidence.recheck(claims | {"smoothed": test | {"noise": "gaussian"}})
    with pytest.raises(CheckError, match="not one that the p-value pays for"):
        evidence.recheck(claims | {"smoothed": test | {"noise": "uniform"}})


def check_training(inputs):
    spec = Embed(model="m", triggers="t", dataset="d", recipe="noise", noise="uniform", epochs=3)
    assert run_job(embed.KIND, spec, inputs).result.noise == "uniform"


if __name__ == "__main__":
    marked = marked_model(Path(sys.argv[1]))
    check_evidence(marked, check_certificate(marked))
    check_training(marked)
