"""Options that a claimant picks after seeing the labels are paid for in p."""

import itertools
import math
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
from scipy.stats import binom
from torchvision import models

from certmark_core.claims.ownership import false_claims, reading_price
from certmark_core.claims.ownership.reading_price import prices
from certmark_core.data.layout import model_inputs
from certmark_core.models.model import shape_of_list
from certmark_core.schemas.errors import InputError

MLP = {"format": "safetensors", "architecture": "mlp", "activation": "relu", "input_shape": [784]}
LAST = MLP | {"input_shape": [32, 32, 3]}
RESNET = {"format": "checkpoint", "architecture": "resnet20", "input_shape": [3, 32, 32]}
OWN = {"mean": [0.4921, 0.4837, 0.4502], "std": [0.2437, 0.2411, 0.2593]}


def log10_price(*reading):
    return sum(prices(*reading).values())


def test_the_p_value_has_room_for_every_priced_reading():
    # The chance that a quarter of the draws reach a count, over the chance q that one does.
    q = np.linspace(1e-4, 1, 100_000)
    worst = (binom.sf(63, 256, q) / q).max()

    assert (1 + worst * 2700) * (1 + 2 / reading_price.SHARE) ** 6 < 1 + 4 * 2700


def test_the_counts_of_typed_numbers_sum_to_at_most_one():
    typed = {float(f"{d}e{e}") for d in range(-999, 1000) for e in range(-25, 20)}

    # A list of one takes half.
    assert 0.25 < sum(10 ** -reading_price.log10_list_count([value]) for value in typed) <= 0.5


def test_shapes_and_architectures_are_not_undercounted():
    sizes = [size for size in range(1, 37) if 36 % size == 0]
    shapes = [s for n in range(1, 6) for s in itertools.product(sizes, repeat=n)]
    names = [*timm.list_models(), *timm.list_pretrained(), *models.list_models(module=models)]

    assert reading_price.shape_count(36) == sum(math.prod(shape) == 36 for shape in shapes)
    assert len(names) <= reading_price.MOST_ARCHITECTURES


@pytest.mark.parametrize(
    ("read_as", "committed", "shape", "charged"),
    [
        (MLP, None, (28, 28), set()),
        (MLP | {"input_shape": [1, 28, 28], "mean": [0], "std": [1]}, None, (28, 28), set()),
        (LAST, LAST, (32, 32, 3), set()),
        (MLP | {"input_shape": [3072]}, LAST, (32, 32, 3), {"input_shape"}),
        (MLP, {"format": "pt2"}, (28, 28), {"network"}),
        (MLP, {"format": "onnx"}, (28, 28), set()),
        (LAST, None, (32, 32, 3), {"input_shape"}),
        (MLP, MLP | {"input_shape": [28, 28]}, (28, 28), set()),
        (MLP, MLP | {"input_shape": [3, 28, 28]}, (28, 28), set()),
        (MLP | {"input_range": "none"}, None, (784,), set()),
        (RESNET, None, (32, 32, 3), set()),
        (RESNET | OWN, RESNET | OWN, (32, 32, 3), set()),
        ({"input_shape": [32, 32, 3], "fixes_input_shape": True}, None, (32, 32, 3), set()),
        ({"input_shape": [3, 64, 16]}, None, (3072,), {"input_shape"}),
        (RESNET | OWN, None, (32, 32, 3), {"mean and std"}),
        (RESNET, RESNET | OWN, (32, 32, 3), {"mean and std"}),
        (MLP | {"activation": "tanh"}, None, (28, 28), {"activation"}),
        (MLP | {"checkpoint_key": "ema"}, None, (28, 28), {"checkpoint_key"}),
        (RESNET | {"architecture": "timm:resnet18"}, None, (32, 32, 3), {"architecture"}),
        ({"output": "logit", "repairs": [{"code": "output_stated"}]}, None, (4,), {"output"}),
    ],
)
def test_only_what_was_fixed_before_the_labels_is_free(read_as, committed, shape, charged):
    assert prices(read_as, committed, shape).keys() == charged


def from_folder(mean, std):
    applied = {"mean": np.float32(mean).tolist(), "std": np.float32(std).tolist()}
    taken = {"code": "folder_normalisation", "message": f"Took {applied}"}
    return {"repairs": [taken], "normalisation": applied}


def test_a_scaling_is_free_just_if_it_is_the_committed_one_however_it_is_spelt():
    replaced = {"repairs": [{"code": "normalisation_replaced"}]}
    unchanged = {"mean": [0], "std": [1]}
    spellings = [
        [OWN, OWN | replaced, from_folder(**OWN), from_folder(**OWN) | {"mean": OWN["mean"]}],
        [{}, unchanged, unchanged | replaced, from_folder(**unchanged)],
        [{"mean": [0.5]}, {"mean": [0.5] * 3, "std": [1]}, from_folder([0.5], [1])],
    ]

    for ours, theirs in itertools.product(spellings, repeat=2):
        for read_as, committed in itertools.product(ours, theirs):
            price = log10_price(read_as, committed, (3, 8, 8))
            assert price == 0 if ours is theirs else price >= math.log10(64)


@pytest.mark.parametrize(
    ("stored", "shapes"),
    [
        ((3, 4, 4), [(3, 4, 4), (4, 4, 3), (48,)]),
        ((4, 4, 3), [(3, 4, 4), (4, 4, 3), (48,)]),
        ((48,), [(3, 4, 4), (4, 4, 3), (48,)]),
        ((4, 4), [(1, 4, 4), (4, 4, 1), (16,)]),
    ],
)
def test_a_mean_is_free_just_if_each_element_of_a_trigger_gets_the_committed_value(stored, shapes):
    size, readings = math.prod(stored), []
    for shape in shapes:
        places = model_inputs(np.arange(size, dtype="f").reshape(1, *stored), shape).flatten()
        lists = [[1, 2, 3], [1, 2, 3, 4]]
        lists += [f(each, size // len(each)) for each in lists for f in (np.tile, np.repeat)]
        for mean in lists:
            with suppress(InputError):
                spread = np.broadcast_to(
                    np.reshape(mean, shape_of_list("", len(mean), shape)), shape
                )
                read_as = {"input_shape": shape, "fixes_input_shape": True, "mean": list(mean)}
                readings.append((read_as, spread.flatten()[places.argsort()].tolist()))

    assert len(readings) >= 8
    for (ours, applied), (committed, before) in itertools.product(readings, repeat=2):
        assert (not prices(ours, committed, stored)) == (applied == before)


def test_a_copy_with_its_own_normalisation_is_still_detected():
    price = log10_price(RESNET | OWN, None, (32, 32, 3))

    assert false_claims.threshold(64, 10, 1e-6, price) == 53
    usual = dict(zip(OWN, reading_price.WELL_KNOWN[0], strict=True))
    price = log10_price(RESNET | usual, None, (32, 32, 3))
    assert false_claims.threshold(64, 10, 1e-6, price) == 30
    assert binom.sf(29, 64, 0.1) < 1e-6 / (10_801 * 64 * 26) < binom.sf(28, 64, 0.1)


@pytest.mark.slow
def test_a_claimant_who_tunes_every_option_frames_no_more_than_the_significance():
    """He tries each activation and checkpoint, a grid of values, and a `mean` for each feature."""
    features, count, classes, significance, trials = 200, 64, 10, 0.2, 40
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(count, features, generator=generator)
    shapes = (features, 300), (300, classes)
    checkpoints = {
        key: [torch.randn(shape, generator=generator) / shape[0] ** 0.5 for shape in shapes]
        for key in (None, "ema")
    }
    grid = [[value] for value in (0, 0.1, 0.3, 0.5, 0.8, 2)]
    framed = {"paid": 0, "unpaid": 0}

    def scores(options):
        first, second = checkpoints[options["checkpoint_key"]]
        z = (x - torch.as_tensor(options["mean"])) / torch.as_tensor(options["std"]) @ first
        return getattr(torch, options["activation"])(z) @ second

    def readings(y):
        fields = "checkpoint_key", "activation", "mean", "std"
        for values in itertools.product(checkpoints, ("relu", "tanh", "sigmoid"), grid, grid[1:]):
            yield dict(zip(fields, values, strict=True))
        tuned = {"mean": torch.full((features,), 0.5), "std": torch.ones(features)}
        optimizer = torch.optim.Adam([each.requires_grad_() for each in tuned.values()], 0.03)
        plain = {"checkpoint_key": None, "activation": "relu"}
        for _ in range(150):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(3 * scores(plain | tuned), y).backward()
            optimizer.step()
            tuned["std"].data.clamp_(min=0.1)
        for digits in (1, 2, 7):
            yield plain | {
                k: [float(f"{n:.{digits}g}") for n in v.tolist()] for k, v in tuned.items()
            }

    for _ in range(trials):
        y, least = torch.randint(classes, (count,), generator=generator), dict.fromkeys(framed, 1)
        for options in readings(y):
            matches = int((scores(options).argmax(1) == y).sum())
            price = log10_price(MLP | {"input_shape": [features]} | options, None, (features,))
            for name, paid in (("paid", price), ("unpaid", 0)):
                least[name] = min(least[name], false_claims.p_value(matches, count, classes, paid))
        framed = {name: framed[name] + (least[name] <= significance) for name in framed}

    assert framed["paid"] <= significance * trials < trials / 2 < framed["unpaid"]


def test_a_new_family_of_noise_is_not_standard():
    class Cauchy:
        family, norm, std = "cauchy", 2, 0.3

    assert not false_claims.is_standard(Cauchy())
