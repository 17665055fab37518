import gzip
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import Resize

from core.data.data_files import (
    COLOUR,
    GREY,
    LABELS,
    assert_holds,
    codes,
    idx,
    npy,
    npz,
    read,
    refused,
    tarred,
    zipped,
)


@pytest.mark.parametrize("name", ["mnist-test.npz", "cifar10-test.npz"])
def test_real_files_read_as_numpy_reads_them(shared, name):
    path = shared / "data" / name
    dataset = read({name: path.read_bytes()})

    with np.load(path) as arrays:
        assert_holds(dataset, arrays["x"], arrays["y"])
    assert (dataset.info.format, dataset.info.classes) == ("npz", 10)
    assert dataset.info.repairs == dataset.info.warnings == ()


@pytest.mark.parametrize(
    "keys",
    [
        "X y",
        "images labels",
        "data target",
        "x_test y_test",
        "testX testY",
        "data_x data_y",
        "arr_0 arr_1",
        "arr_1 arr_0",
        "digits labels",
    ],
)
def test_the_usual_key_names_are_found(keys):
    x, y = keys.split()

    assert_holds(read({"a.npz": npz(**{y: LABELS, x: GREY})}), GREY, LABELS)


@pytest.mark.parametrize("keys", ["x", "images data labels", "x_train y_test", "a b c", "x images"])
def test_unclear_key_names_are_refused(keys):
    file = npz(**dict.fromkeys(keys.split(), LABELS))

    refused({"a.npz": file}, "unclear_arrays", keys.split()[0])


def test_extra_arrays_are_reported_unless_they_are_ours():
    ours = read({"a.npz": npz(x=GREY, y=LABELS, certmark_labels=np.array("drawn"))})
    theirs = read({"a.npz": npz(x=GREY, y=LABELS, x_adv=COLOUR, notes=np.array([{}]))})

    assert ours.info.repairs == ()
    assert_holds(theirs, GREY, LABELS)
    assert "x_adv" in theirs.info.repairs[0].message


def test_a_split_is_read_only_when_chosen():
    file = {"a.npz": npz(x_train=GREY[:8], y_train=LABELS[:8], x_test=GREY[8:], y_test=LABELS[8:])}

    refused(file, "several_splits", "`test`", "`train`", "`split`")
    refused(file, "unknown_split", "`val`", "`test`", split="val")
    assert_holds(read(file, split="Test"), GREY[8:], LABELS[8:])
    refused({"a.npz": npz(x=GREY, y=LABELS)}, "unknown_split", split="test")


def test_npy_pairs_come_loose_or_in_archives():
    pair = {"labels.npy": npy(LABELS), "images.npy": npy(COLOUR)}
    wrapped = {f"run 3/{name}": content for name, content in pair.items()}

    for files in (pair, {"a.zip": zipped(wrapped)}, {"a.tgz": tarred(wrapped)}):
        assert_holds(read(files), COLOUR, LABELS)


def test_idx_comes_plain_gzipped_or_with_both_splits():
    test = {"t10k-images-idx3-ubyte": idx(GREY), "t10k-labels-idx1-ubyte": idx(LABELS)}
    train = {"train-images.idx3-ubyte": idx(GREY[:4]), "train-labels.idx1-ubyte": idx(LABELS[:4])}
    gzipped = {f"{name}.gz": gzip.compress(content) for name, content in test.items()}

    assert_holds(read(test), GREY, LABELS)
    assert_holds(read(gzipped), GREY, LABELS)
    assert_holds(read({"mnist.tgz": tarred(gzipped | train)}, split="test"), GREY, LABELS)
    assert_holds(read(gzipped | train, split="train"), GREY[:4], LABELS[:4])
    refused(gzipped | train, "several_splits")


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "i8", ">u2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_other_numbers_become_float32_unscaled(dtype, order):
    dataset = read({"a.npz": npz(x=COLOUR.astype(dtype, order=order), y=LABELS)})

    assert_holds(dataset, COLOUR.astype(np.float32), LABELS)


@pytest.mark.parametrize(
    "y", [LABELS[:, None], LABELS.astype("f4"), LABELS.astype("u1"), LABELS.astype(str)]
)
def test_labels_are_class_numbers_however_stored(y):
    assert_holds(read({"a.npz": npz(x=GREY, y=y)}), GREY, LABELS)


def test_one_hot_labels_give_the_number_of_classes():
    dataset = read({"a.npz": npz(x=GREY, y=np.eye(5)[LABELS])})

    assert_holds(dataset, GREY, LABELS)
    assert (dataset.info.classes, codes(dataset.info.repairs)) == (5, {"one_hot_labels"})


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_named_labels_are_numbered_in_order(dtype):
    dataset = read({"a.npz": npz(x=GREY, y=np.array(["ant", "bee", "cat"], dtype)[LABELS])})

    assert_holds(dataset, GREY, LABELS)
    assert dataset.info.class_names == ("ant", "bee", "cat")


@pytest.mark.parametrize(
    "y",
    [
        [0, -1],
        [0, 0.5],
        [0, np.nan],
        [0, np.inf],
        [0, 2**40],
        [[1, 0], [0.9, 0.1]],
        [[1, 0], [1, 1]],
        [[1, 0], [0, 0]],
    ],
)
def test_a_bad_label_is_named_by_row(y):
    refused({"a.npz": npz(x=GREY[:2], y=np.array(y))}, "bad_label", "Row 1")


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_inputs_must_be_finite(value):
    x = GREY.astype(float)
    x[7, 2, 2] = value

    refused({"a.npz": npz(x=x, y=LABELS)}, "not_finite", "Row 7")


def test_arrays_that_are_no_data_set_are_refused():
    refused({"a.npz": npz(x=GREY, y=LABELS[:5])}, "count_mismatch", "12×5×6")
    refused({"a.npz": npz(x=GREY[:0], y=LABELS[:0])}, "no_data")
    refused({"a.npz": npz(x=GREY * 1j, y=LABELS)}, "not_numbers", "complex")
    refused({"x.npy": npy(GREY) * 2, "y.npy": npy(LABELS)}, "damaged_file", "goes on")
    refused({"a.npz": npz(x=GREY, y=LABELS)}, "unused_option", "label_column", label_column="y")


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"x": torch.zeros(2)}, tmp_path / "a.pt")

    refused({"a.npz": npz(x=np.array([Marker()]), y=LABELS[:1])}, "not_numbers", "pickled")
    refused({"a.pkl": pickle.dumps(Marker())}, "unknown_format")
    refused({"a.pt": (tmp_path / "a.pt").read_bytes()}, "unknown_format", "PyTorch")
    assert not (tmp_path / "ran").exists()


def test_uint8_that_is_not_pixels_is_warned_of():
    assert codes(read({"a.npz": npz(x=GREY % 2, y=LABELS)}).info.warnings) == {"uint8_not_pixels"}


def test_arrays_are_resized_as_torchvision_resizes():
    expected = np.stack([Resize((8, 4))(Image.fromarray(image)) for image in COLOUR])

    for arrange in (lambda x: x, lambda x: x.transpose(0, 3, 1, 2), lambda x: x[..., 0]):
        dataset = read({"a.npz": npz(x=arrange(COLOUR), y=LABELS)}, resize="8x4")
        assert_holds(dataset, arrange(expected), LABELS)
    refused({"a.npz": npz(x=GREY[:, 0], y=LABELS)}, "not_images", resize="8")


def test_two_arrays_of_token_ids_are_refused():
    files = {"input_ids.npy": npy(np.array([[2, 3]])), "y.npy": npy(np.array([1]))}

    refused(files | {"input_ids-idx2-b": npy(np.array([[3, 2]]))}, "duplicate_file", "input_ids")
