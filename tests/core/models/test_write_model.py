from dataclasses import replace

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from certmark_core.graph.interpreter import logits
from certmark_core.models.fresh import with_new_head
from certmark_core.models.networks import cifar_resnet
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import write_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.model_files import assert_computes, inputs, mlp, read, refusal


def trained(graph):
    """One step of gradient descent in training mode, which moves BatchNorm's statistics too."""
    weights = {name: t.clone().requires_grad_() for name, t in graph.weights.items()}
    moved = replace(
        graph, weights=weights, buffers={n: t.clone() for n, t in graph.buffers.items()}
    )
    logits(moved, inputs(graph.input_shape), training=True).log_softmax(1)[:, 0].mean().backward()
    torch.optim.Adam(weights.values(), lr=0.01).step()
    x = inputs(graph.input_shape)
    assert not torch.allclose(logits(moved, x), logits(graph, x))
    return moved


def round_trip(files, originals, classes=None, **options):
    """The trained graph, and the written files, which must read back to it."""
    options = ModelOptions(**options)
    before = [file.path.read_bytes() for file in originals]
    graph = read_model(originals, options).graph
    graph = trained(with_new_head(graph, classes, seed=0) if classes else graph)

    written, new_options = write_model(originals, options, graph, files.folder())

    reread = read_model(written, new_options).graph
    assert_computes(reread, lambda x: logits(graph, x))
    assert reread.weights.keys() == graph.weights.keys()
    assert [file.path.read_bytes() for file in originals] == before
    return graph, written


def tied_network(classes=3):
    torch.manual_seed(0)
    twice = nn.Linear(4, 4)
    return nn.Sequential(twice, nn.ReLU(), twice, nn.ReLU(), nn.Linear(4, classes))


def test_an_old_checkpoint_comes_back_for_todays_strict_loading(shared, files):
    original = NamedFile("resnet.th", shared / "models/cifar10-resnet20.th")

    graph, [file] = round_trip(files, [original], architecture="resnet20", mean="0.5", std="0.25")

    users = nn.ModuleDict({"module": cifar_resnet("resnet20", 3, 10)}).eval()
    assert load_file(file.path).keys() == users.state_dict().keys()
    users.load_state_dict(load_file(file.path))
    assert_computes(graph, lambda x: users["module"]((x - 0.5) / 0.25))
    assert file.name == "resnet.safetensors"


def test_an_order_that_only_the_checkpoint_knew_is_kept(files):
    layers = zip(["in", "z", "a", "out"], mlp(6, 5, 5, 5, 3)[::2], strict=True)
    file = files.checkpoint(nn.ModuleDict(dict(layers)).state_dict())

    graph, _ = round_trip(files, [file], architecture="mlp")

    assert list(graph.weights)[2::2] == ["z.weight", "a.weight", "out.weight"]


@pytest.mark.parametrize("classes", [None, 7])
@pytest.mark.parametrize("form", ["checkpoint", "pt2"])
def test_tied_weights_and_a_new_head_load_into_the_users_module(files, form, classes):
    if form == "pt2":
        graph, written = round_trip(files, [files.pt2(tied_network(), (4,))], classes)
    else:
        file = files.checkpoint(tied_network().state_dict())
        graph, written = round_trip(files, [file], classes, architecture="mlp")

    users = tied_network(classes or 3)
    users.load_state_dict(load_file(written[0].path))
    assert_computes(graph, users)


def test_a_trained_pt2_can_be_trained_again(files):
    def network():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2)).eval()

    _, first = round_trip(files, [files.pt2(network(), (4,))])
    graph, second = round_trip(files, first)

    for written in (first, second):
        assert [file.name for file in written] == ["model.safetensors", "model.old-weights.pt2"]
    users = network()
    users.load_state_dict(load_file(second[0].path))
    assert_computes(graph, users)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"4.bias": None}, "Missing: 4.bias"),
        ({"extra": torch.ones(1)}, "Left over: extra"),
        ({"4.weight": torch.ones(3, 9)}, "Wrong shape or type: 4.weight"),
        ({"2.bias": torch.ones(4)}, "Tied, yet different"),
    ],
)
def test_weights_beside_a_pt2_must_be_its_own(files, changes, named):
    state = {n: t for n, t in (tied_network().state_dict() | changes).items() if t is not None}
    pair = [files.pt2(tied_network(), (4,)), files.safetensors(state)]

    assert named in refusal(pair, "wrong_weights")


def test_the_candidate_that_was_not_chosen_is_written_unchanged(files):
    both = nn.ModuleDict({"model": mlp(6, 5, 3), "ema": mlp(6, 5, 3, seed=1)})
    file = files.checkpoint({"state_dict": both.state_dict()})

    graph, [written] = round_trip(
        files, [file], architecture="mlp", checkpoint_key="state_dict.ema"
    )

    both.load_state_dict(load_file(written.path))
    assert_computes(graph, both["ema"])
    torch.testing.assert_close(both["model"].state_dict(), mlp(6, 5, 3).state_dict())


@pytest.mark.parametrize(("classes", "outputs"), [(None, 1), (2, 2)])
def test_a_half_precision_single_logit_is_written_in_float32(files, classes, outputs):
    file = files.safetensors(mlp(6, 5, 1).half().state_dict())

    _, [written] = round_trip(files, [file], classes, architecture="mlp")

    weight = load_file(written.path)["2.weight"]
    assert (weight.shape, weight.dtype) == ((outputs, 5), torch.float32)


def test_onnx_comes_back_as_onnx(shared, files):
    original = NamedFile("net.onnx", shared / "models/onnx/resnet_2b.onnx")

    graph, [file] = round_trip(files, [original], mean="0.5")

    session = onnxruntime.InferenceSession(file.path)
    name = session.get_inputs()[0].name

    def by_runtime(x):
        rows = [session.run(None, {name: one.numpy()})[0] for one in (x - 0.5).split(1)]
        return torch.cat([torch.from_numpy(row) for row in rows])

    assert_computes(graph, by_runtime)


def test_onnx_with_other_classes_is_refused(shared, files):
    original = NamedFile("net.onnx", shared / "models/onnx/mnist-net_256x2.onnx")

    with pytest.raises(InputError, match="last layer of a new size"):
        round_trip(files, [original], classes=3)


def test_a_graph_that_the_files_would_not_give_back_is_refused(files):
    file = files.checkpoint(mlp(6, 5, 3).state_dict())
    graph = read(file, architecture="mlp", activation="tanh").graph

    with pytest.raises(InputError, match="does not give the trained model's logits"):
        write_model([file], ModelOptions(architecture="mlp"), graph, files.folder())
