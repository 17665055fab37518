import re

import pytest
import torch
import torchvision
from torch import nn

from certmark_core.models.networks import cifar_resnet
from support.model_files import assert_computes, codes, mlp, read, refusal, unsettled


@pytest.fixture(scope="module")
def resnet():
    return unsettled(cifar_resnet("resnet20", channels=1, classes=7))


def renamed(module, *changes):
    state = module.state_dict()
    for pattern, replacement in changes:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


@pytest.mark.parametrize(
    "change",
    [("^", "module."), ("^", "_orig_mod.module."), ("^", "net."), ("^layer2", "layer2._orig_mod")],
)
def test_prefixes_are_read_past_and_kept_in_the_names(files, resnet, change):
    state = renamed(resnet, change)

    model = read(files.safetensors(state), architecture="resnet20")

    assert_computes(model.graph, resnet)
    assert {*model.graph.weights, *model.graph.buffers} == state.keys()
    assert codes(model.info.repairs) > {"classes_changed", "channels_changed"}
    assert (model.info.input_shape, model.info.classes) == ((1, 32, 32), 7)


def test_other_names_are_matched_by_order_but_not_once_sorted(files, resnet):
    state = renamed(resnet, ("bn", "norm"), ("layer", "stage"), ("linear", "classifier"))

    model = read(files.checkpoint(state), architecture="resnet20")

    assert_computes(model.graph, resnet)
    assert "layers_matched" in codes(model.info.repairs)
    refusal(files.safetensors(state), "ambiguous_layers", architecture="resnet20")


def test_blocks_numbered_from_one_are_not_confused_with_ours(files, resnet):
    state = renamed(resnet, (r"\.(\d)\.", lambda found: f".{int(found[1]) + 1}."))

    assert_computes(read(files.checkpoint(state), architecture="resnet20").graph, resnet)


def test_a_renamed_layer_of_a_shape_of_its_own_needs_no_order(files, resnet):
    state = renamed(resnet, ("linear", "head"))

    assert_computes(read(files.safetensors(state), architecture="resnet20").graph, resnet)


def test_layers_listed_in_another_order_are_not_guessed_at(files, resnet):
    state = renamed(resnet, ("bn", "norm"), ("layer", "stage"))
    convolutions_first = dict(sorted(state.items(), key=lambda item: "conv" not in item[0]))

    refusal(files.checkpoint(convolutions_first), "ambiguous_layers", architecture="resnet20")


def test_missing_left_over_and_misshapen_tensors_are_named(files, resnet):
    state = resnet.state_dict() | {"scale": torch.ones(1), "bn1.bias": torch.ones(5)}
    del state["layer2.1.bn1.running_var"]

    text = refusal(files.checkpoint(state), "wrong_architecture", architecture="resnet20")

    assert "Missing: layer2.1.bn1.running_var." in text
    assert "Left over: scale." in text
    assert "bn1.bias is 5 in place of 16" in text


def test_a_negative_variance_is_named(files, resnet):
    file = files.checkpoint(resnet.state_dict() | {"bn1.running_var": -torch.ones(16)})

    assert "bn1.running_var" in refusal(file, "bad_weights", architecture="resnet20")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"activation": "tanh"}, "bad_option"),
        ({"input_shape": "32,32,1"}, "bad_input_shape"),
        ({"input_shape": "1024"}, "bad_input_shape"),
        ({"input_shape": "1,100000,100000"}, "too_large"),
    ],
)
def test_options_that_the_architecture_cannot_obey_are_refused(files, resnet, options, code):
    refusal(files.checkpoint(resnet.state_dict()), code, architecture="resnet20", **options)


@pytest.mark.parametrize(
    ("build", "wrong", "right"),
    [
        (lambda: mlp(6, 5, 3), "cnn", "mlp"),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 4), nn.Linear(8, 3)), "resnet20", "cnn"),
        (lambda: cifar_resnet("resnet32", 3, 100), "resnet20", "resnet32"),
        (
            lambda: torchvision.models.resnet18(num_classes=5),
            "resnet18-cifar",
            "torchvision:resnet18",
        ),
    ],
)
def test_a_wrong_or_absent_architecture_is_answered_with_the_right_one(files, build, wrong, right):
    file = files.checkpoint(build().state_dict())

    assert f"They fit {right}:" in refusal(file, "wrong_architecture", architecture=wrong)
    assert f"They fit {right}:" in refusal(file, "architecture_needed")
