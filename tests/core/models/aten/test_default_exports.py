"""Real classifiers, written by PyTorch's two exporters with their default settings."""

import pytest
import torch
from torch import nn
from torchvision import models

from certmark_core.graph.interpreter import logits
from certmark_core.models.onnx.onnx_model import read_onnx
from certmark_core.models.pt2.pt2_model import read_pt2
from certmark_core.schemas.files import NamedFile

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

SHAPE = (3, 64, 64)
BUILDERS = {
    "resnet18": models.resnet18,
    "mobilenet_v3": models.mobilenet_v3_small,
    "efficientnet_b0": models.efficientnet_b0,
    "vit": lambda num_classes: models.VisionTransformer(64, 16, 2, 4, 32, 64, 0, 0, num_classes),
}


def trained_looking(name):
    """Fresh models have a zero head or unit statistics, which would hide a wrong reading."""
    torch.manual_seed(0)
    module = BUILDERS[name](num_classes=10)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        module(torch.rand(16, *SHAPE))
    return module.eval()


@pytest.fixture(scope="module", params=BUILDERS)
def module(request):
    return trained_looking(request.param)


def as_pt2(module, folder, batch, **options):
    program = torch.export.export(module, (torch.rand(batch, *SHAPE),), **options)
    torch.export.save(program, folder / "model.pt2")
    return read_pt2(NamedFile("model.pt2", folder / "model.pt2"), None)


def as_onnx(module, folder, batch, **options):
    example = (torch.rand(batch, *SHAPE),)
    torch.onnx.export(module, example, folder / "model.onnx", verbose=False, **options)
    main, *others = (NamedFile(path.name, path) for path in sorted(folder.iterdir()))
    return read_onnx(main, others, None)


@torch.no_grad()
def assert_same_logits(model, module):
    for count in (1, 2, 7):
        x = torch.rand(count, *SHAPE)
        expected = module(x)
        # Folding BatchNorm rounds every weight anew, by 6e-8, through up to 80 layers.
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(logits(model.graph, x), expected, rtol=0, atol=tolerance)
    assert expected.std(0).mean() > 20 * tolerance


def test_pt2_gives_pytorchs_logits_and_tensors(module, tmp_path):
    model = as_pt2(module, tmp_path, batch=1)

    assert_same_logits(model, module)
    assert list(model.info.weights) == [name for name, _ in module.named_parameters()]
    assert list(model.info.buffers) == [name for name, _ in module.named_buffers()]


def test_onnx_gives_pytorchs_logits_and_reports_folding(module, tmp_path):
    model = as_onnx(module, tmp_path, batch=1)

    assert_same_logits(model, module)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
    assert ("batch_norm_folded" in [each.code for each in model.info.warnings]) == has_batch_norm
    if not has_batch_norm:
        assert model.info.dimension == sum(each.numel() for each in module.parameters())


@pytest.mark.parametrize("export", [as_pt2, as_onnx])
@pytest.mark.parametrize("open_batch", [False, True])
def test_attention_is_freed_from_any_batch(export, open_batch, tmp_path):
    module = trained_looking("vit")
    shapes = ({0: torch.export.Dim.DYNAMIC},) if open_batch else None

    model = export(module, tmp_path, batch=4, dynamic_shapes=shapes)

    assert_same_logits(model, module)
    assert ("batch_freed" in [each.code for each in model.info.repairs]) != open_batch


@pytest.mark.parametrize("options", [{"dynamo": False}, {"opset_version": 23}])
def test_attention_from_the_older_exporter_and_as_one_operator(options, tmp_path):
    module = trained_looking("vit")

    assert_same_logits(as_onnx(module, tmp_path, batch=2, **options), module)


def test_unoptimised_onnx_keeps_batch_norm_and_every_parameter(tmp_path):
    module = trained_looking("resnet18")

    model = as_onnx(module, tmp_path, batch=1, optimize=False)

    assert_same_logits(model, module)
    assert model.info.weights.keys() == dict(module.named_parameters()).keys()
    assert "bn1.running_var" in model.info.buffers
    assert not model.info.warnings
