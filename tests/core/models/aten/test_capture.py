import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from certmark_core.graph.interpreter import logits
from certmark_core.models.aten.capture import capture_plain
from certmark_core.models.networks import flat_features, plain_network
from certmark_core.schemas.errors import InputError
from support.model_files import capture


class Around(nn.Module):
    """A convolution, then `function`, with every element of the result as a logit."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        x = self.function(4 * self.conv(x))
        return x.flatten(1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 7, 3, 2, 1), nn.BatchNorm2d(7)
        self.first, self.second, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
        self.second.weight = self.first.weight

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2))
        out = F.avg_pool2d(out.relu_(), out.size(3)).view(out.size(0), -1)
        return self.head(self.second(self.first(out))).squeeze(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_tensors_keep_their_names_and_order_and_a_shared_one_counts_once():
    module = Block()

    graph = capture(module, (3, 8, 8))

    assert list(graph.weights) == [name for name, _ in module.named_parameters()]
    assert "second.weight" not in graph.weights
    assert list(graph.buffers) == [name for name, _ in module.named_buffers()]
    assert graph.classes == 1
    for count in (1, 2, 5):
        x = torch.rand(count, 3, 8, 8)
        torch.testing.assert_close(logits(graph, x), module(x)[:, None])


def test_a_training_step_matches_the_modules():
    module, x = Block(), torch.rand(5, 3, 8, 8)
    graph = capture(copy.deepcopy(module), (3, 8, 8))
    weights = {name: each.clone().requires_grad_() for name, each in graph.weights.items()}

    logits(graph, x, weights, training=True).square().sum().backward()
    module.train()(x).square().sum().backward()

    for name, parameter in module.named_parameters():
        torch.testing.assert_close(weights[name].grad, parameter.grad)
    torch.testing.assert_close(graph.buffers["norm.running_var"], module.norm.running_var)


@pytest.mark.parametrize(
    ("activation", "bias"), [("relu", True), ("sigmoid", False), ("tanh", True)]
)
@pytest.mark.parametrize(
    ("channels", "shape"),
    [((), (6,)), ((), (2, 1, 3)), ((3, 2, 5), (3, 9, 12)), ((1, 2, 2), (1, 4, 5))],
    ids=["flat", "unflattened", "cnn", "room for one window"],
)
def test_a_plain_network_gets_the_graph_that_exporting_gives(channels, shape, bias, activation):
    features = flat_features(channels, *shape[1:]) if channels else 6
    module = plain_network(channels, (features, 4, 4, 4, 1), activation, bias=bias)
    module.fc3.weight = module.fc2.weight

    graph, exported = capture_plain(module, shape), capture(module, shape)

    assert graph.nodes == exported.nodes
    assert (graph.input_shape, graph.classes, graph.head) == (shape, 1, exported.head)
    assert list(graph.weights) == list(exported.weights)
    torch.testing.assert_close(graph.tensors, exported.tensors, rtol=0, atol=0)


def functions():
    return [
        *(nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.ELU(0.5), nn.SELU(), nn.GELU("tanh")),
        *(nn.Mish(), nn.Softplus(2), nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(), nn.SiLU()),
        *(nn.GroupNorm(2, 4), nn.LayerNorm([6, 6]), nn.Softmax(1), nn.LogSoftmax(2)),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d(4), nn.AdaptiveMaxPool2d(1), nn.Conv2d(4, 4, 2, padding="same")),
        *(nn.Conv2d(4, 4, 3, padding=2, padding_mode=mode) for mode in ("reflect", "circular")),
        nn.ReplicationPad2d((1, 2, 0, 3)),
        *(nn.InstanceNorm2d(4), nn.InstanceNorm2d(4, affine=True)),
        lambda x: x.max(1, keepdim=True)[0] + x.max(-1).values[..., None],
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 3), nn.MaxPool1d(3, 2), nn.AvgPool1d(2)),
        lambda x: torch.stack(x.unbind(1)[::-1], 2).roll((1, -2), (1, 2)).flip(3),
        lambda x: torch.cat(x.chunk(3, 3)[::-1] + x.split([1, 5], 3), 3).repeat(1, 2, 1, 1),
        lambda x: 1 - F.normalize(x, dim=1) + x.amax(2, True) - x.sum((1, 3), True).abs().sqrt(),
        lambda x: torch.add(x.exp().rsqrt(), x.erf().square(), alpha=3).maximum(-x).clamp(max=9),
        lambda x: x[:, [2, 0]].transpose(0, 2).sigmoid().transpose(0, 2) @ x[:, 1:3],
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("at", range(len(functions())))
def test_each_operator_gives_what_pytorch_does(at):
    module, x = Around(functions()[at]), torch.randn(3, 3, 6, 6)

    torch.testing.assert_close(logits(capture(module, (3, 6, 6)), x), module(x))


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: torchvision.models.squeezenet1_1(), 48),
        (lambda: torchvision.models.DenseNet(8, (2, 2), 8), 32),
        (lambda: torchvision.models.shufflenet_v2_x0_5(), 32),
        (lambda: timm.create_model("convnextv2_atto"), 32),
        (lambda: timm.create_model("test_nfnet"), 32),
        (lambda: timm.create_model("test_vit3", img_size=32), 32),
        (lambda: timm.models.SwinTransformer(32, 2, 3, 5, "avg", 8, (2,), (2,), None, 4), 32),
    ],
    ids=["squeezenet", "densenet", "shufflenet", "convnext", "nfnet", "vit", "swin"],
)
def test_library_classifiers_give_their_own_logits(build, size):
    module, x = build().requires_grad_(False), torch.rand(3, 3, size, size)
    for parameter in module.parameters():
        parameter += 0.02 * torch.randn_like(parameter)

    graph = capture(module, (3, size, size))

    torch.testing.assert_close(logits(graph, x), module(x), rtol=1e-4, atol=1e-5)


def through_a_view(x):
    x[:, 0].mul_(2)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sin().cos(), "cos.default, sin.default"),
        (through_a_view, "changed in place through a view"),
        (lambda x: x - x.mean(0), "rest of its batch"),
        (nn.BatchNorm2d(4, track_running_stats=False), "no running statistics"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "with running statistics"),
        (lambda x: x.max(1).indices * x[:, 0], "mul.Tensor"),
        (nn.Linear(5, 2), "input_shape"),
        (lambda x: nn.functional.dropout(x, 0.1), "even in evaluation mode"),
        (lambda x: nn.functional.pad(x, (0, 1), value=-torch.inf), "an infinite value"),
    ],
)
def test_what_cannot_be_lowered_exactly_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        capture(Around(function), (3, 6, 6))
