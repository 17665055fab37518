"""The client on Windows and macOS, as far as Linux can imitate them."""

import hashlib
import stat
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import click
import onnx
import pytest

from certmark.cli.saving import Saveable, save
from certmark.local_files import dataset_files, model_files

# The order of these names depends on letter case, and on how `é` is stored.
NAMES = ("Zebra/b.png", "Zebra/C.png", "ant/a.png", "élan/é.png", "élan/f.png", "fox/f.png")
# What certmark 0.2 gives on Linux.
RELEASED = "0ed668bd999726558f4c37e8ae48a1914b172aba1b244d30a49c2fd5abccdb44"
RELEASED_WITH_ODD_NAMES = "f1a65d8035af3b2f87e2db2c290596c8df10c7c92f5e6f6ac1f3c839f0ba656f"


def decomposed(name):
    return unicodedata.normalize("NFD", name)


@pytest.fixture
def system(monkeypatch):
    """Takes a value of `sys.platform`, which `zipfile` reads too."""

    def imitate(name):
        monkeypatch.setattr(sys, "platform", name)
        if name == "win32":
            monkeypatch.setattr(Path, "__lt__", lambda a, b: str(a).lower() < str(b).lower())

    return imitate


def folder_of(path, names):
    (path / "empty").mkdir()
    for name in names:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(b"{}")
    return path


def digest(folder):
    with dataset_files(folder) as (file,):
        return hashlib.sha256(file.path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "spelling"), [("linux", str), ("win32", str), ("darwin", str), ("darwin", decomposed)]
)
def test_a_folder_has_its_released_digest_on_every_system(tmp_path, system, name, spelling):
    folder = folder_of(tmp_path, map(spelling, NAMES))
    system(name)
    assert digest(folder) == RELEASED


@pytest.mark.parametrize("name", ["linux", "win32"])
def test_odd_names_that_came_with_the_data_count_as_released(tmp_path, system, name):
    folder = folder_of(tmp_path, [*map(decomposed, NAMES), "ant/Thumbs.db"])
    system(name)
    assert digest(folder) == RELEASED_WITH_ODD_NAMES


@pytest.mark.parametrize(
    ("name", "litter", "hidden"),
    [
        ("win32", ["ant/Thumbs.db", "desktop.ini"], {"st_file_attributes": 2}),
        ("darwin", ["Icon\r", ".DS_Store", "ant/._a.png"], {"st_flags": stat.UF_HIDDEN}),
    ],
)
def test_only_the_systems_own_hidden_litter_is_left_out(
    tmp_path, monkeypatch, system, name, litter, hidden
):
    folder = folder_of(tmp_path, [*NAMES, *litter])
    system(name)
    monkeypatch.setattr(Path, "lstat", lambda _: SimpleNamespace(**hidden))  # Every file is hidden.
    assert digest(folder) == RELEASED


@pytest.mark.parametrize(("name", "spelling"), [("win32", str), ("darwin", decomposed)])
def test_a_models_folder_has_the_same_names_in_the_same_order(tmp_path, system, name, spelling):
    names = ["model.safetensors", "README.md", "config.json", "vocab.txt", "é.txt"]
    folder = folder_of(tmp_path, map(spelling, names))
    system(name)
    assert [file.name for file in model_files(folder)] == names


@pytest.mark.parametrize("location", ["é.bin", decomposed("é.bin")])
def test_macos_finds_external_weights_under_either_spelling(tmp_path, system, location):
    weights = onnx.TensorProto(external_data=[{"key": "location", "value": location}])
    model = onnx.ModelProto(graph=onnx.GraphProto(initializer=[weights]))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / decomposed("é.bin")).touch()
    system("darwin")
    assert [file.name for file in model_files(tmp_path / "m.onnx")] == ["m.onnx", location]


def saved(folder, *names):
    items = [Saveable(name, Path.touch, may_nest=True) for name in names]
    return [path.relative_to(folder).as_posix() for path in save(items, str(folder), "job_1")]


@pytest.mark.parametrize(
    ("name", "on_windows"),
    [
        ("NUL", "_NUL"),
        ("aux.tar.gz", "_aux.tar.gz"),
        ("COM1 .onnx", "_COM1 .onnx"),
        ("con/a./b.json", "_con/a_/b.json"),
        ('what?<*>|".onnx', "what______.onnx"),
        ("model.onnx.", "model.onnx_"),
        ("console.onnx", "console.onnx"),
    ],
)
def test_a_stored_name_makes_an_ordinary_file_on_windows(tmp_path, system, name, on_windows):
    assert saved(tmp_path, name) == [name]
    system("win32")
    assert saved(tmp_path, name) == [on_windows]


@pytest.mark.parametrize(
    ("name", "twin"), [("win32", "É.bin"), ("darwin", "É.bin"), ("darwin", decomposed("é.bin"))]
)
def test_no_file_replaces_its_twin_where_the_two_are_one(tmp_path, system, name, twin):
    assert saved(tmp_path / "linux", "é.bin", twin) == ["é.bin", twin]
    system(name)
    with pytest.raises(click.UsageError, match="the same name"):
        saved(tmp_path / "other", "é.bin", twin)
    assert not (tmp_path / "other").exists()
