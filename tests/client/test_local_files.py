"""A folder must read as the same data set that `ImageFolder`, or a zip of it, would give."""

import gzip
import os
from pathlib import Path

import pytest
from PIL import Image

from certmark.local_files import dataset_files, model_files
from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError


@pytest.fixture
def pets(tmp_path):
    for shade, name in enumerate(("cat", "dog", "eel")):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(tmp_path / "pets" / name / f"{name}.png")
    return tmp_path / "pets"


def labels_by_shade(paths):
    with dataset_files(paths) as files:
        data = read_dataset(files, DatasetOptions())
    return {int(x.max()): int(y) for x, y in zip(data.x, data.y, strict=True)}


def refusal(paths):
    with pytest.raises(InputError) as caught:
        labels_by_shade(paths)
    return caught.value.code


@pytest.mark.parametrize("linked", ["cat", "cat/cat.png"])
def test_links_are_followed_so_that_no_class_loses_its_number(pets, linked):
    (pets / linked).symlink_to((pets / linked).rename(pets.parent / "zebra"))

    assert labels_by_shade(pets) == {0: 0, 1: 1, 2: 2}
    assert labels_by_shade(list(pets.iterdir())) == {0: 0, 1: 1, 2: 2}


def test_an_empty_class_does_not_renumber_the_others(pets):
    (pets / "cat" / "cat.png").rename(pets / "cat" / ".DS_Store")

    assert refusal(pets) == "unclear_classes"
    assert refusal(list(pets.iterdir())) == "no_data"


@pytest.mark.parametrize("target", ["nowhere", "..", "link"])
def test_a_link_to_nothing_or_in_a_loop_is_refused(pets, target):
    (pets / "cat" / "link").symlink_to(target)

    assert refusal(pets) == "bad_link"


def test_a_folder_may_come_with_a_table_of_labels(pets):
    table = pets.parent / "labels.csv"
    table.write_text("filename,label\ncat.png,2\ndog.png,0\neel.png,1\n")

    assert labels_by_shade([pets, table]) == {0: 2, 1: 0, 2: 1}


def test_a_folder_keeps_its_digest_through_new_times_and_hidden_files(pets, monkeypatch):
    with dataset_files(pets) as (file,):
        before = file.name, file.path.read_bytes()
    os.utime(pets / "cat" / "cat.png", (1e9, 1e9))
    (pets / ".DS_Store").write_bytes(b"x")
    monkeypatch.chdir(pets)

    with dataset_files(Path()) as (file,):
        assert (file.name, file.path.read_bytes()) == before


def test_a_folder_is_not_a_model(pets):
    with pytest.raises(InputError, match="Name the model's file"):
        model_files(pets)


def test_a_packed_model_is_unpacked_within_a_limit_and_cleared_away(tmp_path, monkeypatch):
    path, content = tmp_path / "net.onnx.gz", bytes(range(256)) * 9
    path.write_bytes(packed := gzip.compress(content))
    (file,) = model_files(path)
    assert (file.name, file.path.read_bytes()) == ("net.onnx", content)
    unpacked = file.path
    del file
    assert not unpacked.exists()
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="cut short"):
        model_files(path)
    path.write_bytes(packed)
    monkeypatch.setattr("certmark.local_files._MAX_UNPACKED_BYTES", len(content) - 1)
    with pytest.raises(InputError, match="unpacks to over"):
        model_files(path)
