"""Older files and rarer layers give the runtime's answers, and each table is right or refuses."""

import functools
from itertools import product

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils.parametrizations import weight_norm
from torchvision.models import swin_transformer as swin

from certmark_core.bounds.intervals import margin_bounds, require_interval_rules
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import Planes, margin_planes
from certmark_core.bounds.regions import Ball, Box, Region
from certmark_core.fingerprint.disguise import disguised
from certmark_core.graph.interpreter import logits
from certmark_core.graph.prepared import PreparedGraph
from certmark_core.graph.survey import Survey
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.counted import require_counted
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.model_files import capture
from support.pt2_files import exported
from support.small_networks import margins_at

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::UserWarning",
    "ignore::FutureWarning",
)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def resized(**how):
    return Applied(functools.partial(F.interpolate, **how))


def partly_overwritten(x):
    y = x * 2
    y[:, 1:][:, :, :2] = x[:, :1, 1:3]
    y[:, :1, :, -1:] = 0.5
    return y


LINE, IMAGE, VOLUME = (2, 7), (2, 4, 5), (2, 4, 5, 3)
FORMS = {
    "transposed": (IMAGE, lambda: nn.ConvTranspose2d(2, 3, (3, 2), 2, (1, 0), (1, 0))),
    "transposed-groups": (LINE, lambda: nn.ConvTranspose1d(2, 4, 3, 3, 4, 2, 2, dilation=2)),
    "transposed-3d": (VOLUME, lambda: nn.ConvTranspose3d(2, 1, 2, (1, 2, 1))),
    "convolution-3d": (VOLUME, lambda: nn.Conv3d(2, 3, (2, 3, 2), (2, 1, 1), (0, 1, 1))),
    "max-3d": (VOLUME, lambda: nn.MaxPool3d((3, 2, 2), 2, (1, 0, 0), ceil_mode=True)),
    "average-3d": (VOLUME, lambda: nn.AvgPool3d(2)),
    "average-3d-edges": (VOLUME, lambda: nn.AvgPool3d(3, 2, 1, True, count_include_pad=False)),
    "average-3d-padded": (VOLUME, lambda: nn.AvgPool3d(3, 2, 1, ceil_mode=True)),
    "nearest": (IMAGE, lambda: resized(scale_factor=(1.7, 0.7))),
    "bilinear": (IMAGE, lambda: resized(size=(7, 3), mode="bilinear")),
    "bicubic": (IMAGE, lambda: resized(scale_factor=1.5, mode="bicubic", align_corners=True)),
    "trilinear": (VOLUME, lambda: resized(scale_factor=(1.1, 1.0, 2.0), mode="trilinear")),
    "weight-norm": (LINE, lambda: weight_norm(nn.Conv1d(2, 3, 3))),
    "weight-norm-whole": (LINE, lambda: weight_norm(nn.Linear(7, 3), dim=None)),
    "assignment": (IMAGE, lambda: Applied(partly_overwritten)),
}


def network(form):
    torch.manual_seed(0)
    shape, layer = FORMS[form]
    first = getattr(nn, f"Conv{len(shape) - 1}d")(2, 2, 1)
    body = nn.Sequential(first, nn.ReLU(), layer(), nn.ReLU(), nn.Flatten())
    x = torch.rand(3, *shape)
    return body.extend([nn.Linear(body(x).shape[1], 9), nn.ReLU(), nn.Linear(9, 4)]).eval(), x


def read(path, x, **options):
    """The model, once its own runtime has agreed with it."""
    files = [NamedFile(path.name, path)]
    model = read_model(files, ModelOptions(**options))
    opinion = SecondOpinion(model, files, x)
    assert opinion.basis.departures == ()
    assert (opinion.answers(x) >= 0).all()
    opinion.require_same_weights(x)
    return model


def as_file(module, example, kind, folder, **options):
    path = folder / f"model.{kind}"
    if kind == "pt2":
        path.write_bytes(exported(module, example))
    else:
        torch.onnx.export(module, (example,), path, dynamo=False, input_names=["x"], **options)
    return path


# PyTorch cannot export the last form as ONNX.
@pytest.mark.parametrize(("form", "kind"), [*product(FORMS, ["pt2", "onnx"])][:-1])
def test_each_form_gives_what_its_runtime_does(tmp_path, form, kind):
    module, x = network(form)
    path = as_file(module, x[:2], kind, tmp_path, dynamic_axes={"x": {0: "n"}})
    graph = read(path, x).graph
    require_counted(graph)
    if kind == "pt2":
        torch.testing.assert_close(logits(graph, x), module(x))


@pytest.mark.parametrize("scale", [1, 1e-4])
@pytest.mark.parametrize(
    "layer",
    [
        Applied(lambda x: x.narrow(2, -3, 2).narrow(3, 1, 4)),
        Applied(lambda x: x.movedim(-1, 1).moveaxis(1, 2)),
        Applied(lambda x: x.swapaxes(1, -1).swapdims(2, 1)),
        Applied(lambda x: x.movedim((1, -1), (2, 1)).mT),
        nn.ChannelShuffle(2),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(2),
        nn.GLU(),
        nn.GLU(1),
        nn.RMSNorm(6),
        nn.RMSNorm((4, 6), 1e-3, elementwise_affine=False),
    ],
)
def test_layers_that_are_spelt_with_others_give_what_pytorch_does(tmp_path, layer, scale):
    x = scale * torch.randn(3, 8, 4, 6, generator=torch.Generator().manual_seed(0))
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3)).eval()

    graph = read(as_file(module, x[:2], "pt2", tmp_path), x).graph

    torch.testing.assert_close(logits(graph, x), module(x))


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_each_table_of_rules_holds_for_each_form_or_refuses_it(form):
    module, x = network(form)
    graph, labels = capture(module, x.shape[1:]), module(x).argmax(1)
    moved = {name: each * 1.1 for name, each in graph.weights.items()}
    prepared = PreparedGraph(graph, Survey.of(graph, x), x, graph.weights, 2, {})
    torch.testing.assert_close(prepared(moved), functional_call(module, moved, x))
    torch.testing.assert_close(logits(disguised(graph, 0), x), module(x))
    graph, x = graph.to("cpu", torch.float64), x.double()
    if "linear" in form or "cubic" in form:
        for require in (Network, require_interval_rules):
            with pytest.raises(InputError, match="no rule for: resample"):
                require(graph)
        return
    copies = torch.arange(len(x)).repeat(40)
    # Wide enough for ReLUs to switch; then so narrow that a bound must be the margin itself.
    for width, slack in ((0.2, torch.inf), (1e-9, 1e-6)):
        points = x[copies] + width * torch.randn_like(x[copies]).sign()
        reached = margins_at(graph, points, labels[copies])
        ball = Ball(torch.inf, torch.full((len(x),), width).double(), (-9.0,), (9.0,))
        planes = margin_planes(Network(graph), Region(x, ball), labels, "crown")
        spread = Planes(planes.region.of(copies), planes.slope[copies], planes.value[copies])
        boxed = margin_bounds(graph, Box(x, torch.full_like(x, width)), labels)[copies]
        rivals = F.one_hot(labels[copies], graph.classes) == 0
        for bound in (spread.at(points), boxed[rivals].view(len(copies), -1)):
            assert -1e-12 <= (reached - bound).min() <= (reached - bound).max() <= slack


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11])
def test_old_opsets_are_read(tmp_path, opset):
    layers = nn.Conv2d(2, 3, 2), nn.ReLU6(), nn.BatchNorm2d(3), resized(size=(6, 8))
    module = nn.Sequential(*layers, nn.AvgPool2d(3), nn.Flatten(), nn.Linear(12, 4), nn.Softmax(1))
    x = torch.rand(3, *IMAGE)
    graph = read(as_file(module.eval(), x[:1], "onnx", tmp_path, opset_version=opset), x).graph
    torch.testing.assert_close(logits(graph, x).softmax(1), module(x))


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.parametrize("shape", [(6,), (3, 5, 5)])
def test_a_file_with_no_batch_axis_takes_batches(tmp_path, kind, shape):
    front = [nn.Conv2d(3, 6, 3), nn.ReLU(), Applied(lambda x: x.mean((1, 2)))] * (len(shape) > 1)
    module, x = nn.Sequential(*front, nn.Linear(6, 3)), torch.rand(4, *shape)
    path = as_file(module.eval(), x[0], kind, tmp_path)
    model = read(path, x)
    assert [each.code for each in model.info.repairs] == ["batch_added"]
    torch.testing.assert_close(logits(model.graph, x), torch.stack([module(row) for row in x]))
    with pytest.raises(InputError, match="input_shape"):
        read(path, x, input_shape=(5, 5))


def test_nodes_may_come_in_any_order_but_not_in_a_circle(tmp_path):
    module, x = network("convolution-3d")
    proto = onnx.load(path := as_file(module, x, "onnx", tmp_path))
    proto.graph.node.reverse()
    onnx.save(proto, path)
    torch.testing.assert_close(logits(read(path, x).graph, x), module(x))
    proto.graph.node[-1].input[0] = proto.graph.node[0].output[0]
    onnx.save(proto, path)
    with pytest.raises(InputError, match="cycle"):
        read(path, x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_torchvisions_swin_keeps_its_masks_out_of_the_weights(tmp_path, kind):
    second = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    module = swin.SwinTransformer([2, 2], 8, [2], [2], [4, 4], num_classes=5, **second).eval()
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = torch.rand(3, 3, 16, 16)
    graph = read(as_file(module, x[:1], kind, tmp_path), x).graph
    torch.testing.assert_close(logits(graph, x), module(x), rtol=1e-4, atol=1e-4)
    assert all(each.min() > -100 for each in graph.weights.values())


@pytest.mark.parametrize("wrap", [lambda state: {"state_dict": [state]}, lambda state: (state, 7)])
def test_unpadded_weights_in_a_list_get_advice_that_leads_to_their_network(tmp_path, wrap):
    layers = nn.Conv2d(1, 2, 4, 2), nn.ReLU(), nn.Conv2d(2, 3, 4, 2), nn.ReLU(), nn.Flatten()
    module, x = nn.Sequential(*layers, nn.Linear(75, 4)), torch.rand(3, 1, 28, 28)
    torch.save(wrap(module.state_dict()), tmp_path / "m.pth")
    files = [NamedFile("m.pth", tmp_path / "m.pth")]
    guessed = read_model(files, ModelOptions(architecture="cnn"))
    assert "such as 1,28,28" in guessed.info.model_dump_json()
    graph = read_model(files, ModelOptions(architecture="cnn", input_shape="1,28,28")).graph
    torch.testing.assert_close(logits(graph, x), module(x))


def test_whoever_holds_only_torchscript_is_given_a_line_that_works(tmp_path, monkeypatch):
    module, x = network("weight-norm")
    monkeypatch.chdir(tmp_path)
    torch.jit.trace(module, x).save("model.pt")
    with pytest.raises(InputError) as refusal:
        read(tmp_path / "model.pt", x)
    exec(str(refusal.value).split("`")[-2], {"torch": torch, "example_batch": x})
    torch.testing.assert_close(logits(read(tmp_path / "model.onnx", x).graph, x), module(x))
