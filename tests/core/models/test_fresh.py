import pytest
import torch
from torch import nn

from certmark_core.models.fresh import fresh_model, redrawn
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions
from support.model_files import Files, read


@pytest.mark.parametrize(
    ("architecture", "shape", "dimension"),
    [
        ("mlp", (1, 28, 28), 785 * 1024 + 1025 * 10),
        ("cnn", (1, 28, 28), 166_406),
        ("resnet20", (3, 32, 32), 269_722),
        ("torchvision:squeezenet1_1", (3, 32, 32), 1_235_496 - 990 * 513),
    ],
)
def test_a_fresh_model_reads_back_at_its_known_size(tmp_path, architecture, shape, dimension):
    options = ModelOptions(architecture=architecture, mean="0.5")

    written, new_options = fresh_model(options, shape, 10, 0, tmp_path)

    info = read_model(written, new_options).info
    assert (info.dimension, info.input_shape, info.classes) == (dimension, shape, 10)
    assert new_options.mean == (0.5,)


@pytest.mark.parametrize("architecture", ["cnn", "resnet20"])
def test_the_seed_alone_decides_the_bytes(files, architecture):
    def content(seed):
        options = ModelOptions(architecture=architecture)
        [file], _ = fresh_model(options, (9, 9), 3, seed, files.folder())
        return file.path.read_bytes()

    before = torch.get_rng_state()

    assert content(1) == content(1) != content(2**100 + 1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("architecture", "shape", "classes", "code"),
    [
        (None, (4,), 2, "architecture_needed"),
        ("cnn", (30,), 2, "bad_input_shape"),
        ("cnn", (1, 3, 3), 2, "bad_input_shape"),
        ("resnet20", (30,), 2, "bad_input_shape"),
        ("torchvision:resnet18", (1, 28, 28), 2, "bad_architecture"),
        ("mlp", (4,), 1, "bad_classes"),
        ("mlp", (3, 1000, 1000), 2, "too_large"),
        ("timm:vit_gigantic_patch14_224", (3, 224, 224), 2, "too_large"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, architecture, shape, classes, code):
    with pytest.raises(InputError) as caught:
        fresh_model(ModelOptions(architecture=architecture), shape, classes, 0, tmp_path)

    assert caught.value.code == code


def test_a_redrawn_network_keeps_nothing_of_the_trained_one(tmp_path):
    def graph_of(seed):
        torch.manual_seed(seed)
        layers = (
            nn.Conv2d(1, 4, 3),
            nn.BatchNorm2d(4),
            nn.Flatten(),
            nn.LayerNorm(16),
            nn.Linear(16, 3),
        )
        module = nn.Sequential(*layers)
        for tensor in module.state_dict().values():
            tensor.copy_(1 + torch.rand(tensor.shape))
        return read(Files(tmp_path).pt2(module.eval(), (1, 4, 4))).graph

    one, other = (redrawn(graph_of(seed), 7) for seed in (0, 1))
    torch.testing.assert_close(one.tensors, other.tensors)
    assert one.weights["1.weight"].tolist() == one.buffers["1.running_var"].tolist() == [1] * 4
    assert 0.2 < one.weights["4.weight"].abs().max() <= 16**-0.5
