import pytest
import torch
import torchvision
from torch import nn

from certmark_core.graph.interpreter import logits
from certmark_core.models.fresh import with_new_head
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support.model_files import assert_computes, capture, inputs, mlp, read


class RightProduct(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(6, classes))

    def forward(self, x):
        return x @ self.kernel


@pytest.mark.parametrize(
    ("build", "shape", "head"),
    [
        (lambda classes: mlp(6, 5, classes), (6,), {"2.weight", "2.bias"}),
        (RightProduct, (6,), {"kernel"}),
        (
            lambda classes: torchvision.models.squeezenet1_1(num_classes=classes),
            (3, 48, 48),
            {"classifier.1.weight", "classifier.1.bias"},
        ),
    ],
)
def test_only_the_last_layer_changes_and_it_fits_a_module_of_that_size(build, shape, head):
    graph = capture(build(3), shape)

    new = with_new_head(graph, 8, seed=0)

    users = build(8).eval()
    users.load_state_dict(new.weights)
    assert_computes(new, users)
    assert {name for name in new.weights if new.weights[name] is not graph.weights[name]} == head
    assert (new.classes, logits(graph, inputs(shape)).shape) == (8, (3, 3))


@pytest.mark.parametrize("name", ["mnist-net_256x2", "cifar10_small", "Convnet_maxpool"])
def test_exported_networks_get_a_head(shared, name):
    graph = read(NamedFile(name, shared / f"models/onnx/{name}.onnx")).graph

    assert logits(with_new_head(graph, 4, seed=0), inputs(graph.input_shape)).shape == (3, 4)


def test_the_seed_alone_decides_the_draw():
    graph = capture(mlp(100, 3), (100,))
    before = torch.get_rng_state()

    one, same, other = (with_new_head(graph, 50, s).weights["0.weight"] for s in (1, 1, 2**64 + 1))

    assert torch.equal(one, same)
    assert not torch.equal(one, other)
    assert torch.equal(torch.get_rng_state(), before)
    # Of 5,000 uniform draws within ±1/√100, none exceeds 0.099 with probability 0.99^5000.
    assert 0.099 < one.abs().max() <= 0.1


def shared_head():
    twice = nn.Linear(4, 4)
    return nn.Sequential(nn.Flatten(), twice, twice)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (shared_head, "shares its weights"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3)), "batch_norm"),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten()), "1×1"),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 1), nn.Flatten()), "not the model's classes"),
    ],
)
def test_a_model_with_no_plain_last_layer_is_refused(build, why):
    with pytest.raises(InputError, match=why):
        with_new_head(capture(build(), (1, 2, 2)), 5, seed=0)
