import pytest
import torch

from support.model_files import assert_computes, codes, mlp, read, refusal


@pytest.mark.parametrize("save", ["checkpoint", "safetensors"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_become_float32(files, save, dtype):
    module = mlp(6, 5, 3).to(dtype)

    model = read(getattr(files, save)(module.state_dict()), architecture="mlp")

    assert_computes(model.graph, module.float())
    assert "precision_changed" in codes(model.info.repairs)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e300])
def test_a_weight_that_float32_cannot_hold_is_named(files, value):
    state = mlp(6, 5, 3).double().state_dict()
    state["2.bias"][1] = value

    text = refusal(files.safetensors(state), "non_finite_weights", architecture="mlp")

    assert "float32: 2.bias." in text


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_quantised_and_complex_weights_are_named(files, dtype):
    state = mlp(6, 5, 3).state_dict()
    state["0.weight"] = state["0.weight"].to(dtype)

    assert "0.weight" in refusal(files.safetensors(state), "unsupported_tensor", architecture="mlp")


@pytest.mark.parametrize("weight", [torch.ones(0, 3), torch.eye(3).to_sparse()])
def test_empty_and_sparse_weights_are_refused(files, weight):
    refusal(files.checkpoint({"fc.weight": weight}), "unsupported_tensor", architecture="mlp")


def test_views_of_one_flat_buffer_are_read_as_their_own_tensors(files):
    flat = torch.linspace(-1, 1, 9)
    weight, bias = flat[:6].view(2, 3).T, flat[6:]

    model = read(files.checkpoint({"weight": weight, "bias": bias}), architecture="mlp")

    assert_computes(model.graph, lambda x: x @ weight.T + bias)
    assert model.info.dimension == 9
