"""Which files of a Hugging Face folder are uploaded. The order is that of `from_pretrained`."""

import json

import pytest
import transformers

from certmark.cli.saving import Saveable, save
from certmark.hub_folders import HubFolder
from certmark_core.schemas.errors import InputError
from support.hub_folders import WORDS, text_folder

WEIGHTS = b"\0" * 1000


def folder_of(path, files):
    for name, content in {"config.json": b"{}", **files}.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(content)
    return HubFolder.at(path)


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


@pytest.mark.parametrize(
    ("files", "taken", "others"),
    [
        (["model.safetensors", "pytorch_model.bin"], "model.safetensors", ["pytorch_model.bin"]),
        (["marked.safetensors", "pytorch_model.bin"], "pytorch_model.bin", ["marked.safetensors"]),
        (["diffusion_pytorch_model.safetensors"], "diffusion_pytorch_model.safetensors", []),
        (
            ["model.safetensors", "best.pth.tar", "onnx/m.x"],
            "model.safetensors",
            ["best.pth.tar", "onnx/m.x"],
        ),
    ],
)
def test_only_the_weights_that_the_loader_takes_are_uploaded(tmp_path, files, taken, others):
    found = folder_of(tmp_path, dict.fromkeys(files, WEIGHTS))
    assert ([file.name for file in found.files], found.strangers) == (
        [taken, "config.json"],
        others,
    )


def test_shards_and_harmless_files_come_along_and_small_binaries_are_named(tmp_path):
    harmless = {"1_Pooling/config.json": b"{}", "spiece.model": WEIGHTS, ".gitattributes": b""}
    shards = {
        "a.bin": WEIGHTS,
        "b.bin": WEIGHTS,
        "pytorch_model.bin.index.json": index("a.bin", "b.bin"),
    }
    found = folder_of(tmp_path, harmless | shards | {"training_args.bin": b"\0"})
    assert {file.name for file in found.files} == {*shards, "config.json", *list(harmless)[:2]}
    assert (found.left_out, found.strangers) == (["training_args.bin"], [])

    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"\0"}
    assert folder_of(tmp_path, adapter).strangers == ["adapter_model.safetensors"]


@pytest.mark.parametrize(
    ("main", "name", "content", "is_other"),
    [
        ("model.safetensors", "pytorch_model.bin", b"\0", True),
        ("w.safetensors", ".w.safetensors", b"\0", True),
        ("model.onnx", ".cache/model.onnx", b"text", True),
        ("model.onnx", "w.pth.tar", b"text", True),
        ("model.safetensors", "tokenizer.model.", b"\0", True),
        ("model.safetensors", "vocab.txt", b"\0", True),
        ("model.onnx", "rng_state.pth", b"\0", True),
        ("model.safetensors", "rng_state.pth", b"\0", False),
        ("model.safetensors", "._model.safetensors", b"\0", True),
        ("model.safetensors", "._model.safetensors", b"\0\5\26\7", False),
        pytest.param("model.safetensors", "training_args.bin", WEIGHTS, True, id="large arguments"),
        pytest.param("model.safetensors", "events.out.tfevents.1", WEIGHTS, True, id="large log"),
        ("model.safetensors", ".banner", b"\0", True),
        ("model.safetensors", ".notes", b"text", True),
        ("model.safetensors", "small.dat", b"\0", True),
        ("model.safetensors", ".git/index", b"\0", False),
        ("model.safetensors", ".cache/model.safetensors.metadata", b"text", False),
        ("model.safetensors", ".DS_Store", b"\0", False),
        ("model.safetensors", ".gitlab-ci.yml", b"text", False),
        ("model.safetensors", "runs/events.out.tfevents.1", b"\0", False),
    ],
)
def test_no_size_and_no_dot_hides_a_file_that_a_loader_might_take(
    tmp_path, main, name, content, is_other
):
    assert folder_of(tmp_path, {main: WEIGHTS, name: content}).strangers == [name] * is_other


@pytest.mark.slow
@pytest.mark.parametrize("name", [".tokenizer.model", "._tekken.json", "tokenizer.model/"])
def test_an_entry_whose_mere_name_empties_the_vocabulary_is_a_stranger(tmp_path, name):
    text_folder(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    before = transformers.AutoTokenizer.from_pretrained(tmp_path)("fine")
    assert HubFolder.at(tmp_path).strangers == []

    path = tmp_path / name
    path.mkdir() if name.endswith("/") else path.write_bytes(b"\0\5\26\7")

    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("fine") != before
    assert HubFolder.at(tmp_path).strangers == [path.name]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no model.safetensors"),
        ({"config.json": b'{"transformers_weights": "../w.safetensors"}'}, "has no ../w"),
        ({"model.safetensors.index.json": index("../w.safetensors")}, "not in"),
        ({"model.safetensors.index.json": b"[1]"}, "damaged"),
        ({"a\\model.safetensors": WEIGHTS}, "backslash"),
    ],
)
def test_a_folder_without_its_weights_is_refused(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        folder_of(tmp_path, files)


def test_a_folders_file_is_saved_in_its_subfolder_and_never_outside(tmp_path):
    names = "m.bin", "1_Pooling/config.json", "a/../../b.json", "/c.json"
    items = [Saveable(name, lambda path: path.touch(), may_nest=True) for name in names]
    saved = [path.relative_to(tmp_path).as_posix() for path in save(items, str(tmp_path), "job")]
    assert saved == ["m.bin", "1_Pooling/config.json", "b.json", "c.json"]
