import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import model_inputs, require_fit
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.errors import InputError

COLOUR = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)
GREY = COLOUR[..., 0].copy()


def by_torchvision(images):
    return torch.stack([to_tensor(Image.fromarray(image)) for image in images])


def dataset(x, y=(0, 1, 2, 1), names=None):
    info = DatasetInfo(
        format="npz",
        count=len(x),
        shape=x.shape[1:],
        dtype=x.dtype.name,
        classes=max(y) + 1,
        class_names=names,
    )
    return Dataset(x, np.array(y), info)


@pytest.mark.parametrize("stored", [(5, 6), (5, 6, 1), (1, 5, 6), (30,), (30, 1)])
@pytest.mark.parametrize("wanted", [(1, 5, 6), (5, 6, 1), (5, 6), (30,), (30, 1), (1, 30)])
def test_grey_images_fit_every_layout(stored, wanted):
    inputs = model_inputs(GREY.reshape(4, *stored), wanted)

    assert torch.equal(inputs, by_torchvision(GREY).reshape(4, *wanted))


@pytest.mark.parametrize("x", [COLOUR, COLOUR.transpose(0, 3, 1, 2)], ids=["last", "first"])
def test_colour_images_fit_every_layout(x):
    expected = by_torchvision(COLOUR)

    assert torch.equal(model_inputs(x, (3, 5, 6)), expected)
    assert torch.equal(model_inputs(x, (5, 6, 3)), expected.permute(0, 2, 3, 1))
    assert torch.equal(model_inputs(x, (90,)), expected.flatten(1))
    assert torch.equal(model_inputs(x, (90, 1)), expected.reshape(4, 90, 1))


def test_flat_colour_rows_are_channels_first_with_a_warning():
    flat = COLOUR.transpose(0, 3, 1, 2).reshape(4, 90)

    assert torch.equal(model_inputs(flat, (3, 5, 6)), by_torchvision(COLOUR))
    assert [notice.code for notice in require_fit(dataset(flat), (3, 5, 6), 3)] == ["flat_colour"]


def test_flattening_warns_only_where_it_reorders_the_stored_numbers():
    def warned(x):
        return [notice.code for notice in require_fit(dataset(x), (90,), 3)]

    assert warned(COLOUR) == ["colour_flattened"]
    assert warned(COLOUR.transpose(0, 3, 1, 2)) == warned(COLOUR.reshape(4, 90)) == []


def test_grey_is_repeated_with_a_warning():
    expected = by_torchvision(GREY).expand(4, 3, 5, 6)

    assert torch.equal(model_inputs(GREY, (3, 5, 6)), expected)
    assert torch.equal(model_inputs(GREY, (5, 6, 3)), expected.permute(0, 2, 3, 1))
    assert [notice.code for notice in require_fit(dataset(GREY), (3, 5, 6), 3)] == ["grey_repeated"]


def test_floats_are_copied_as_they_are_from_a_mapped_cache(tmp_path):
    x = GREY.astype(np.float32)
    dataset(x).save(tmp_path)
    mapped = Dataset.load(tmp_path).x

    model_inputs(mapped, (5, 6)).zero_()

    assert torch.equal(model_inputs(mapped[1:3], (5, 6)), torch.from_numpy(x[1:3]))
    assert model_inputs(mapped[:0], (1, 5, 6)).shape == (0, 1, 5, 6)


@pytest.mark.parametrize(
    ("stored", "wanted", "code"),
    [
        ((5, 6), (1, 6, 5), "shape_mismatch"),
        ((5, 6), (2, 15), "shape_mismatch"),
        ((5, 6), (90,), "shape_mismatch"),
        ((5, 6, 3), (1, 5, 6), "shape_mismatch"),
        ((5, 6, 3), (3, 6, 5), "shape_mismatch"),
        ((5, 6, 4), (120,), "shape_mismatch"),
        ((3, 3, 3), (3, 3, 3), "ambiguous_layout"),
        ((3, 5, 3), (45,), "ambiguous_layout"),
    ],
)
def test_a_misfit_names_both_shapes(stored, wanted, code):
    with pytest.raises(InputError) as refusal:
        model_inputs(np.zeros((2, *stored), np.uint8), wanted)

    assert refusal.value.code == code
    assert all("×".join(map(str, shape)) in str(refusal.value) for shape in (stored, wanted))


def test_a_label_out_of_range_is_named_with_its_row():
    with pytest.raises(InputError, match=r"Row 2 .* label 3.*subtract 1"):
        require_fit(dataset(GREY, (1, 2, 3, 1)), (30,), 3)


def test_only_doubtful_data_is_warned_of():
    def codes(data):
        return [notice.code for notice in require_fit(data, (30,), 4)]

    assert codes(dataset(GREY)) == []
    assert codes(dataset(GREY / np.float32(255))) == []
    assert codes(dataset(GREY.astype(np.float32))) == ["unscaled_pixels"]
    assert codes(dataset(GREY, names=("a", "b", "c"))) == ["class_count"]
