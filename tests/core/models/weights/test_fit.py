import pytest
import torch
from torch import nn

from support.model_files import assert_computes, codes, mlp, read, refusal


def named(module, *names):
    """The module's layers under these names, listed in the order in which they run."""
    layers = [layer for layer in module if isinstance(layer, nn.Linear)]
    return {
        key: tensor
        for layer, name in zip(layers, names, strict=True)
        for key, tensor in layer.state_dict(prefix=f"{name}.").items()
    }


def cnn(features):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 4, 2, 1), nn.Tanh(), nn.Conv2d(4, 5, 4, 2, 1), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(features, 9), nn.Tanh(), nn.Linear(9, 7)),
    )


@pytest.mark.parametrize("save", ["checkpoint", "safetensors"])
@pytest.mark.parametrize("widths", [(6, 3), (6, 5, 4, 3), (3, 8, 3), (6, *[5] * 11, 2)])
def test_an_mlp_of_any_depth_is_read(files, save, widths):
    """With twelve layers, text order puts `10` before `2`."""
    module = mlp(*widths, activation=nn.Tanh)

    model = read(getattr(files, save)(module.state_dict()), architecture="mlp", activation="tanh")

    assert_computes(model.graph, module)
    assert list(model.graph.weights) == list(module.state_dict())


@pytest.mark.parametrize("save", ["checkpoint", "safetensors"])
def test_a_cnn_takes_its_sizes_from_its_tensors(files, save):
    module = cnn(5 * 3 * 3)

    model = read(getattr(files, save)(module.state_dict()), architecture="cnn", activation="tanh")

    assert model.graph.input_shape == (3, 12, 12)
    assert_computes(model.graph, module)


def test_a_cnn_for_oblong_images_needs_their_shape(files):
    module = cnn(5 * 2 * 3)
    file, options = files.checkpoint(module.state_dict()), {"architecture": "cnn"}

    refusal(file, "bad_input_shape", **options)
    refusal(file, "bad_input_shape", input_shape="9,14,3", **options)
    assert_computes(read(file, input_shape="3,9,14", activation="tanh", **options).graph, module)


def test_what_the_weights_cannot_tell_is_recorded(files):
    file = files.checkpoint(mlp(4, 3, 2).state_dict())

    guessed = read(file, architecture="mlp").info
    told = read(file, architecture="mlp", activation="relu", input_shape="1,2,2").info

    assert guessed.activation == "relu"
    assert codes(guessed.assumptions) == {"structure", "activation", "input_shape"}
    assert codes(told.assumptions) == {"structure"}


def test_shapes_alone_can_settle_the_order(files):
    module = mlp(6, 5, 4, 3)

    model = read(files.safetensors(named(module, "z", "m", "a")), architecture="mlp")

    assert_computes(model.graph, module)
    assert "layers_matched" in codes(model.info.repairs)


def test_a_checkpoints_order_settles_what_sorted_names_cannot(files):
    module = mlp(6, 5, 5, 5, 3)
    state = named(module, "first", "lower", "higher", "last")

    assert_computes(read(files.checkpoint(state), architecture="mlp").graph, module)
    for sorted_file in (files.safetensors(state), files.checkpoint(dict(sorted(state.items())))):
        text = refusal(sorted_file, "ambiguous_layers", architecture="mlp")
        assert "lower" in text
        assert "higher" in text


def test_numbers_that_contradict_the_files_order_are_ambiguous(files):
    state = named(mlp(6, 5, 5, 5, 3), "fc1", "fc3", "fc2", "fc4")

    refusal(files.checkpoint(state), "ambiguous_layers", architecture="mlp")


def test_a_search_among_many_alike_layers_ends(files):
    state = named(mlp(*[4] * 27), *"abcdefghijklmnopqrstuvwxyz") | named(mlp(9, 7), "stray")

    refusal(files.safetensors(state), "wrong_architecture", architecture="mlp")


@pytest.mark.parametrize("name", ["2.bias", "2.weight"])
def test_a_missing_tensor_is_named(files, name):
    state = mlp(6, 5, 5, 3).state_dict()
    del state[name]

    text = refusal(files.checkpoint(state), "wrong_architecture", architecture="mlp")

    assert f"Missing: {name}" in text


def test_batch_norm_is_left_over_and_never_dropped(files):
    module = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))

    text = refusal(files.checkpoint(module.state_dict()), "wrong_architecture", architecture="mlp")

    assert "Left over: 1.weight (5)" in text


def test_another_kernel_is_refused_since_its_stride_is_unknown(files):
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 3))

    text = refusal(files.checkpoint(module.state_dict()), "wrong_architecture", architecture="cnn")

    assert "0.weight (4×1×3×3)" in text
    assert "ONNX" in text


def test_a_layer_used_twice_counts_once(files):
    twice = nn.Linear(4, 4)
    module = nn.Sequential(twice, nn.ReLU(), twice, nn.ReLU(), nn.Linear(4, 2))

    model = read(files.checkpoint(module.state_dict()), architecture="mlp")

    assert_computes(model.graph, module)
    assert model.info.dimension == sum(weight.numel() for weight in module.parameters())
    assert model.info.tied == {"2.weight": "0.weight", "2.bias": "0.bias"}
