import tarfile
import zipfile

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from core.data.data_files import (
    COLOUR,
    GREY,
    assert_holds,
    codes,
    image_file,
    in_folders,
    read,
    refused,
    tarred,
    zipped,
)

PETS = ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize("pack", ["zip", "", "gz", "bz2", "xz"])
def test_named_classes_read_as_image_folder_reads_them(tmp_path, pack):
    files = in_folders(COLOUR, ["zebra", "Bee", "ant", "class_10", "class_2", "train"] * 2)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    reference = ImageFolder(tmp_path)

    dataset = read({"upload": zipped(files) if pack == "zip" else tarred(files, pack)})

    assert_holds(dataset, np.stack([image for image, _ in reference]), reference.targets)
    assert dataset.info.class_names == tuple(reference.classes)


def test_numbered_folders_are_not_sorted_as_text():
    dataset = read({"a.zip": zipped(in_folders(GREY, range(12)))})

    assert_holds(dataset, GREY, range(12))
    assert codes(dataset.info.repairs) == {"numbered_folders"}


@pytest.mark.parametrize(("names", "y"), [(["03", "07"], [3, 7]), (["4", "4"], [4, 4])])
def test_a_folders_number_is_its_class_even_if_others_are_missing(names, y):
    assert_holds(read({"a.zip": zipped(in_folders(GREY[:2], names, "set/"))}), GREY[:2], y)


def test_litter_and_wrapping_folders_are_passed_over_and_reported():
    files = in_folders(GREY[:4], PETS, "./My data/v2/") | {
        "__MACOSX/My data/v2/cat/._00.png": b"\0\5\26\7",
        "My data/v2/.DS_Store": b"\0",
        "My data/v2/dog/Thumbs.db": b"\0",
        "My data/v2/.ipynb_checkpoints/00.png": image_file(GREY[5]),
        "My data/README.txt": "Pets.",
    }

    dataset = read({"a.zip": zipped(files)})

    assert_holds(dataset, GREY[:4], [0, 0, 1, 1])
    assert codes(dataset.info.repairs) == {
        "hidden_files",
        "ignored_files",
        "wrapping_folder",
        "class_names",
    }


def test_classes_come_as_windows_paths_loose_files_or_an_archive_each():
    files = in_folders(GREY[:4], PETS)
    windows = {name.replace("/", "\\"): content for name, content in files.items()}
    each = {
        f"{pet}.tar.gz": tarred({name[4:]: files[name] for name in files if pet in name})
        for pet in ("dog", "cat")
    }

    for upload in ({"a.zip": zipped(windows)}, files, each):
        assert_holds(read(upload), GREY[:4], [0, 0, 1, 1])


def test_a_split_is_chosen_by_option_and_keeps_the_other_splits_class_numbers():
    train = in_folders(GREY[:3], ["ant", "cat", "dog"], "pets/train/")
    upload = {"a.zip": zipped(train | in_folders(GREY[4:8], PETS, "pets/seg_test/seg_test/"))}

    refused(upload, "several_splits", "`seg_test`", "`train`", "`split`")
    assert_holds(read(upload, split="train"), GREY[:3], [0, 1, 2])
    assert_holds(read(upload, split="test"), GREY[4:8], [1, 1, 2, 2])
    refused({"a.zip": zipped(train)}, "unknown_split", split="test")


@pytest.mark.parametrize(
    ("folders", "code"),
    [
        (["images", "images"], "no_labels"),
        (["cat", "cat/..x", "."], "no_labels"),
        (["train", "test"], "several_splits"),
        (["a/0", "a/1", "b/0"], "unclear_classes"),
        (["cat/train", "dog/train"], "unclear_classes"),
        (["1", "01"], "unclear_classes"),
        (["1", "2", "10", "other"], "unclear_classes"),
        (["0", "20240101"], "too_large"),
    ],
)
def test_folders_that_do_not_settle_the_classes_are_refused(folders, code):
    refused({"a.zip": zipped(in_folders(GREY[: len(folders)], folders))}, code)


def test_an_empty_named_class_is_refused():
    files = in_folders(GREY[:4], PETS) | {"ant/": b""}

    refused({"a.zip": zipped(files)}, "unclear_classes", "`ant`")


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../cat/9.png", "/cat/9.png", "cat\\..\\..\\9.png"])
def test_paths_that_leave_the_archive_are_refused(pack, name):
    refused({"a": pack(in_folders(GREY[:4], PETS) | {name: image_file(GREY[9])})}, "unsafe_path")


@pytest.mark.parametrize("type", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_in_a_tar_are_refused(type):
    link = tarfile.TarInfo("cat/9.png")
    link.type, link.linkname = type, "dog/02.png"

    refused({"a": tarred(in_folders(GREY[:4], PETS) | {link: b""})}, "link_in_archive", "cat/9.png")


def test_links_repeats_and_odd_compression_in_a_zip_are_refused():
    files, link = in_folders(GREY[:4], PETS), zipfile.ZipInfo("cat/9.png")
    link.external_attr = 0o120777 << 16

    refused({"a": zipped(files | {link: "../dog/02.png"})}, "link_in_archive")
    refused({"a": zipped(files | {"./cat/00.png": image_file(GREY[9])})}, "duplicate_file")
    refused({"a": zipped(files, zipfile.ZIP_BZIP2)}, "unsupported_archive")


def test_names_from_files_are_short_and_printable():
    dataset = read({"a.zip": zipped(in_folders(GREY[:2], ["a\x1b[2J\u202e", "b" * 900]))})

    for text in (*dataset.info.class_names, *(notice.message for notice in dataset.info.repairs)):
        assert text.isprintable()
        assert len(text) < 200


@pytest.mark.parametrize("content", [{}, {".DS_Store": b"x"}])
def test_an_archive_with_no_images_is_an_empty_class(content):
    images = zipped({"1.png": image_file(COLOUR[0])})

    refused(
        {"cat.zip": zipped(content), "dog.zip": images, "eel.zip": images}, "unclear_classes", "cat"
    )


def test_a_zip_suffix_on_a_loose_pictures_name_does_not_move_its_row():
    """Seeds and policies pass over that suffix, so it must not choose what a sample takes."""
    names = ["0/a", "0/a-b", "1/a"]
    files = {name: image_file(COLOUR[at]) for at, name in enumerate(names)}
    renamed = {name + ".zip" * (name == "0/a"): each for name, each in files.items()}
    assert_holds(read(renamed), COLOUR[:3], [0, 0, 1])


@pytest.mark.parametrize("ending", ["", ".zip", ".ZIP", ".tar.gz"])
def test_an_archive_stands_for_a_class_under_its_whole_dotted_name(ending):
    names = ("iris.setosa", "iris.virginica", "rose")
    files = {n + ending: zipped({"a.png": image_file(COLOUR[at])}) for at, n in enumerate(names)}
    assert read(files).info.class_names == names
