import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from certmark_core.graph.interpreter import logits
from certmark_core.models.model import Model
from certmark_core.models.networks import plain_network
from certmark_core.schemas.files import NamedFile
from support.model_files import assert_computes, codes, correct, inputs, mlp, read, refusal


def published(shared, name):
    return NamedFile("upload", shared / "models" / name)


def test_resnet20_gets_its_published_count(shared):
    model = read(
        published(shared, "cifar10-resnet20.th"),
        architecture="resnet20",
        mean="0.485,0.456,0.406",
        std="0.229,0.224,0.225",
    )

    assert correct(model.graph, shared / "data/cifar10-test.npz") == 804
    assert model.info.dimension == 269_722
    assert model.info.weights["module.linear.weight"] == (10, 64)
    assert codes(model.info.repairs) == {"unwrapped", "extras_ignored", "prefix_ignored"}


@pytest.mark.parametrize(
    ("name", "activation", "errors"),
    [
        ("mlp-relu-per", "relu", 160),
        ("mlp-sigmoid-per", "sigmoid", 197),
        ("mlp-tanh-per", "tanh", 219),
        ("cnn-per", "relu", 141),
        ("cnn-ibp", "relu", 151),
        ("cnn-adversarial", "relu", 102),
    ],
)
def test_envelope_checkpoints_have_their_published_errors(shared, name, activation, errors):
    file = published(shared, f"envelope/mnist-{name}.ckpt")

    model = read(file, architecture=name[:3], activation=activation)

    assert correct(model.graph, shared / "data/mnist-test.npz") == 10_000 - errors


def test_the_l2_envelope_checkpoint_classifies_digits(shared):
    model = read(published(shared, "envelope/mnist-cnn-per-l2.ckpt"), architecture="cnn")

    # It has no published error. Its six siblings all get more than 97.5% right.
    assert correct(model.graph, shared / "data/mnist-test.npz") > 9_750


def test_robust_is_one_model_as_safetensors_and_as_a_checkpoint(shared, files):
    file = published(shared, "watermarked/robust.safetensors")

    model = read(file, architecture="cnn")
    twin = read(files.checkpoint(load_file(file.path)), architecture="cnn")

    assert round(correct(model.graph, shared / "data/mnist-test.npz") / 100, 1) == 97.8
    assert (model.info.format, twin.info.format) == ("safetensors", "checkpoint")
    assert model.info.dimension == twin.info.dimension == 166_406
    assert_computes(twin.graph, lambda x: logits(model.graph, x))


def test_onnx_is_normalised_too(shared):
    model = read(
        published(shared, "onnx/resnet_2b.onnx"),
        mean="0.4914,0.4822,0.4465",
        std="0.2471,0.2435,0.2616",
    )

    assert correct(model.graph, shared / "data/cifar10-test.npz") == 690


def test_a_channels_last_input_is_normalised_along_its_last_axis(shared):
    file = published(shared, "onnx/cifar10_small.onnx")
    mean, std = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 1.0, 2.0])

    plain = read(file).graph
    model = read(file, mean=mean.tolist(), std=std.tolist())

    assert_computes(model.graph, lambda x: logits(plain, (x - mean) / std))


def test_a_pt2_is_read_and_an_architecture_beside_it_is_reported(files):
    module = mlp(6, 5, 3)

    model = read(files.pt2(module, (6,)), architecture="cnn", mean="0.5")

    assert_computes(model.graph, lambda x: module(x - 0.5))
    assert model.info.architecture is None
    assert codes(model.info.warnings) == {"option_unused"}


def test_a_single_logit_becomes_two_classes(files):
    module = mlp(6, 5, 1)

    model = read(files.checkpoint(module.state_dict()), architecture="mlp")

    x = inputs((6,))
    torch.testing.assert_close(logits(model.graph, x).softmax(1)[:, 1:], module(x).sigmoid())
    assert model.info.classes == model.graph.classes == 2
    assert "single_logit" in codes(model.info.repairs)


def test_a_model_survives_its_cache(files):
    module = mlp(6, 5, 1)
    model = read(files.checkpoint(module.state_dict()), architecture="mlp", mean="0.5", std="2")
    folder = files.folder()

    model.save(folder)
    loaded = Model.load(folder)

    assert loaded.info == model.info
    assert_computes(loaded.graph, lambda x: logits(model.graph, x))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"input_shape": "3,4,3", "mean": "1,2,3"}, "ambiguous_channels"),
        ({"input_shape": "3,4,3", "mean": "1,2"}, "bad_normalisation"),
        ({"input_shape": "3,4,3", "std": "1,2,3,4"}, "bad_normalisation"),
        ({"std": "1e-60"}, "bad_normalisation"),
        ({"mean": "1e60"}, "bad_normalisation"),
        ({"input_range": "0,1,0,1"}, "bad_input_range"),
        ({"input_shape": "35"}, "bad_input_shape"),
    ],
)
def test_options_must_fit_the_input(files, options, code):
    refusal(files.checkpoint(mlp(36, 2).state_dict()), code, architecture="mlp", **options)


def test_each_feature_of_a_table_can_have_its_own_mean_and_range(files):
    module = mlp(2, 4, 3)
    file = files.checkpoint(module.state_dict())

    model = read(file, architecture="mlp", mean="1,5", input_range="0,2,-10,10")

    assert_computes(model.graph, lambda x: module(x - torch.tensor([1.0, 5.0])))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"some notes", "not a model"),
    ],
)
def test_what_is_not_a_model_is_named(files, content, named):
    assert named in refusal(files.raw(content), "unknown_format", architecture="cnn")


def test_no_file_and_two_models_are_refused(files):
    state = mlp(4, 2).state_dict()

    refusal([], "no_model")
    refusal([files.checkpoint(state), files.safetensors(state)], "too_many_files")


@pytest.mark.slow
@pytest.mark.parametrize("save", ["checkpoint", "safetensors"])
def test_reading_our_own_architectures_imports_no_other_reader(files, save):
    file = getattr(files, save)(plain_network((1, 2), (8, 2), "relu").state_dict())
    script = (
        "import sys, pathlib\n"
        "from certmark_core.models import fresh, read_model as read, runtime, write_model\n"
        "file = read.NamedFile('', pathlib.Path(sys.argv[1]))\n"
        "read.read_model([file], read.ModelOptions(architecture='cnn'))\n"
        "print(*sys.modules)"
    )

    loaded = subprocess.check_output([sys.executable, "-c", script, file.path], text=True).split()

    unused = "onnx timm torchvision PIL torch.export._trace certmark_core.models.pt2"
    assert set(unused.split()) & set(loaded) == set()
