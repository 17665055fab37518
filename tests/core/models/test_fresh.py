import pytest
import torch

from certmark_core.models.fresh import fresh_model
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions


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
