"""A linear model is its own smoothed model, so every true radius and share of votes is known."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy import stats

from certmark_core.certificates.envelope import CheckError
from certmark_core.claims.inputs.statement import InputsClaim, recheck
from certmark_core.jobs import input_smoothing
from certmark_core.noise.gaussian import Gaussian
from certmark_core.robustness.noisy_copies import Copies, confirmed_hits
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.smoothing import sampler
from support.local_jobs import LocalInputs, run_request
from support.model_files import Files, codes

NORMAL = np.full(4, 0.5)
STD = 0.5
ASKED = {"kind": "certify_inputs", "model": "m", "dataset": "d", "method": "smoothing"}
ASKED |= {"noise_std": STD, "norm": 2, "epsilon": 0.5}


def project(folder, distances, **options):
    """Each input lies at its distance, in l2, on the right side of a plane through 0."""
    # The logits are relu(−t) and relu(t), for the signed distance t.
    first = torch.tensor(np.stack([-NORMAL, NORMAL])).float()
    weights = {"fc1.weight": first, "fc2.weight": torch.eye(2)}
    labels = np.arange(len(distances)) % 2
    x = np.outer(np.multiply(distances, 2 * labels - 1), NORMAL).astype("f")
    np.savez(folder / "data.npz", x=x, y=labels)
    options = {"architecture": "mlp", "input_range": "none"} | options
    inputs = LocalInputs(folder).add_model(Files(folder).safetensors(weights).path, **options)
    return inputs.add_dataset("dataset", folder / "data.npz")


def certify(inputs, **fields):
    return run_request(ASKED | fields, inputs)


def test_radii_are_clopper_pearson_bounds_on_votes_that_follow_the_true_law(tmp_path):
    distances = [0.1, 0.25, 0.45, 0.5, 3, -1]
    result = certify(project(tmp_path, distances), samples=4000).result
    *near, far, wrong = result.inputs

    assert result.smoothing.looks == (62, 125, 250, 500, 1000, 2000, 4000)
    for found, distance in zip(near, distances, strict=False):
        assert (found.status, found.draws) == ("unknown", 4000)
        assert stats.binomtest(found.hits, 4000, stats.norm.cdf(distance / STD)).pvalue > 1e-4
        p_lower = stats.beta.ppf(0.001 / (6 * 7), found.hits, 4000 - found.hits + 1)
        assert found.radius == pytest.approx(STD * stats.norm.ppf(p_lower), rel=1e-7)
        assert distance - 0.1 < found.radius < distance
    # With every draw a hit, 62 draws prove p > 0.8422, and Φ(1) is 0.8413.
    assert (far.status, far.radius, far.hits, far.draws) == ("certified", 0.5, 62, 62)
    assert (wrong.status, wrong.radius, wrong.draws) == ("misclassified", 0, 62)
    assert (result.guarantee, result.attacked_accuracy) == ("probabilistic", None)


@pytest.mark.slow
def test_a_certificate_overstates_a_true_distance_no_more_often_than_alpha_allows(tmp_path):
    # Each input lies just inside epsilon, so that every look is a chance to stop on a false proof.
    inputs, alpha, tries, false = project(tmp_path, [0.2499] * 4), 0.3, 150, 0
    for inputs.seed in range(tries):
        result = certify(inputs, epsilon=0.25, samples=400, alpha=alpha).result
        false += any(each.radius > 0.2499 for each in result.inputs)

    # The bound is not idle either: its 16 looks each err with a chance of nearly alpha / 16.
    assert tries * alpha / 6 < false <= tries * alpha


def test_l_infinity_radii_are_smaller_by_the_root_of_the_input_size(tmp_path):
    inputs = project(tmp_path, [0.2, 0.4])
    round_, square = (certify(inputs, norm=norm, epsilon=5) for norm in (2, "inf"))

    assert [2 * each.radius for each in square.result.inputs] == pytest.approx(
        [each.radius for each in round_.result.inputs]
    )
    assert "square root of the input's size, here 2 times" in square.draft.claims["limits"][1]
    assert codes(square.result.warnings) == {"epsilon_out_of_reach"}


def test_the_way_that_shards_are_cut_changes_no_count(tmp_path, monkeypatch):
    inputs = project(tmp_path, [0.1, 0.3, 0.7])
    whole = certify(inputs, samples=300).result
    monkeypatch.setattr(input_smoothing, "_MOST_DRAWS", 37)
    monkeypatch.setattr(input_smoothing, "SHARDS_PER_ROUND", 3)

    assert certify(inputs, samples=300).result == whole
    inputs.seed += 1
    assert certify(inputs, samples=300).result.inputs != whole.inputs


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.5, "pass"), (0.9, "fail")])
def test_a_job_stops_at_the_look_that_settles_its_verdict(tmp_path, accuracy, verdict):
    inputs = project(tmp_path, [3, 3, 0.3, -1])
    result = certify(inputs, require={"accuracy": accuracy, "radius": 0.25}).result

    assert (result.verdict, {each.draws for each in result.inputs}) == (verdict, {62})
    assert "stopped_early" in codes(result.warnings)


def test_copies_are_float64_draws_rounded_once_and_no_two_rows_share_them():
    x = torch.rand(1000)
    copies = Copies(x, 0, STD, seed=7, row=3, indices=range(100))
    noise = np.empty(32 * 1000)
    sampler.fill(Gaussian(STD, 2, len(noise)), sampler.generator(7, "input 3", 1), noise)
    expected = (x.double() + torch.from_numpy(noise).view(32, -1)).float()

    assert torch.equal(copies.between(30, 70)[2:34], expected)
    other = Copies(x, 0, STD, seed=7, row=4, indices=range(100)).between(32, 64)
    assert abs(np.corrcoef((other - x).ravel(), noise)[0, 1]) < 4 / math.sqrt(len(noise))


def test_hits_that_the_second_opinion_denies_do_not_count():
    copies = Copies(torch.zeros(2), 1, 1.0, seed=0, row=0, indices=range(500))
    margins = copies.between(0, 500)[:, 0]

    def hits(lead):
        cpu = torch.device("cpu")
        return confirmed_hits([copies], [margins], lambda x: (x[:, 0] > lead).long(), cpu)

    assert hits(lead=0) == hits(lead=-1) == [(margins > 0).sum()]
    assert hits(lead=0.03) == [(margins > 0.03).sum()] != hits(lead=0)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"noise_std": None}, "needs `noise_std`"),
        ({"method": "bounds"}, "`noise_std` goes with"),
        ({"epsilon": [0.1, 0.2], "norm": "inf"}, "one number"),
        ({"unit": "std", "norm": "inf"}, "no `unit`"),
        ({"restarts": 5}, "`restarts` is a setting of bounds"),
        ({"exact": 0}, "`exact` is a setting of bounds"),
        ({"arithmetic": "float32"}, "`arithmetic` is a setting of bounds"),
    ],
)
def test_settings_that_smoothing_cannot_mean_are_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        CertifyInputs(**ASKED | fields)


def test_hopeless_requirements_and_data_outside_the_range_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"square root.*`norm` 2") as refusal:
        certify(project(tmp_path, [1, 1]), norm="inf", epsilon=0.9, require={"accuracy": 0.5})
    assert refusal.value.code == "out_of_reach"
    with pytest.raises(InputError, match="outside the model's input range"):
        certify(project(tmp_path, [1, 1], input_range=(0, 1)))


@pytest.fixture(scope="module")
def predicate(tmp_path_factory):
    inputs = project(tmp_path_factory.mktemp("job"), [0.3, 3, -0.3, -0.7])
    read_as = {"input_shape": [4], "input_range": "none"}
    model = {"id": "m", "name": None, "sha256": "0" * 64, "files": [], "read_as": read_as}
    known = {"job": "j", "issued_at": 0, "model": model, "datasets": {}}
    return certify(inputs).draft.claims | known


def test_a_statement_is_rechecked_from_its_counts_and_names_the_smoothed_model(predicate):
    claim = InputsClaim()
    sentence = claim.sentence(claim.read(predicate))

    assert "follow from the counts" in recheck(predicate)
    assert "the smoothed model gets 1 of these 4" in sentence
    assert "deployed" not in sentence
    # In the data set's order, the input that is further on the wrong side comes last.
    assert predicate["inputs"][0]["hits"] < predicate["inputs"][1]["hits"]


def without_smoothing(predicate):
    for name in ("method", "noise_std", "samples", "alpha"):
        del predicate["settings"][name]
    del predicate["method"]
    predicate["guarantee"] = "deterministic"


CHANGES = {
    "follow from its counts": lambda p: p["inputs"][2].update(hits=p["inputs"][2]["hits"] - 1),
    "not from the looks": lambda p: p["inputs"][3].update(hits=999, draws=999),
    "counts are not": lambda p: p["inputs"][3].pop("hits"),
    "alpha or input size": lambda p: p["smoothing"].update(alpha=1e-9),
    "input size differs": lambda p: p["model"]["read_as"].update(input_shape=[400]),
    "guarantee differs": lambda p: p.update(guarantee="deterministic"),
    "state the seed": lambda p: p.pop("seed"),
    "draw no noise": without_smoothing,
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_statement_whose_figures_were_changed_is_refused(predicate, words):
    changed = deepcopy(predicate)
    CHANGES[words](changed)
    with pytest.raises(CheckError, match=words):
        recheck(changed)
