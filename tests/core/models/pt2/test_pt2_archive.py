"""Members and stored tensors that PyTorch's loader would read otherwise than we do."""

import io
import json
import struct
import zipfile

import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.models.stored.opening import read_tensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.pt2_files import (
    CONSTANTS,
    PROGRAM,
    SAMPLES,
    WEIGHTS,
    Net,
    X,
    added,
    differs_in_pytorch,
    edited,
    exported,
    in_pytorch,
    member,
    saved,
)


def negated_weights():
    module = Net().eval()
    module.conv.weight.data.neg_()
    return module.state_dict(keep_vars=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data/weights/model.pt", negated_weights()),
        ("data/constants/model.pt", {"scale": torch.zeros(4)}),
    ],
)
def test_a_pickle_that_pytorch_prefers_is_refused(refusal, sound, name, content):
    doctored = added(sound, {name: saved(content)})

    assert differs_in_pytorch(doctored, sound)
    assert name in refusal(doctored)


@pytest.mark.parametrize(
    "name",
    ["models/other.json", "data/aotinductor/model/model.so", "data/weights/weight_99", "version"],
)
def test_any_other_member_is_refused(refusal, sound, name):
    assert name in refusal(added(sound, {name: b"1"}))


def test_a_member_outside_the_folder_is_refused(refusal, sound):
    """With `version` there, PyTorch falls back on its older layout, which is all pickles."""
    assert "one folder" in refusal(added(sound, {"version": b"8.2"}, root=""))


def test_extra_files_and_entries_for_folders_are_read(read, sound):
    folders = ["", ".data/", "data/", "data/weights/", "data/constants/", "extra/"]
    content = added(sound, dict.fromkeys([*folders, "extra/a/b", "extra/A/B"], b""))

    torch.testing.assert_close(logits(read(content).graph, X[:2]), in_pytorch(content))


def test_an_entry_for_the_programs_folder_is_refused_as_pytorch_does(refusal, sound):
    content = added(sound, {"models/": b""})

    with pytest.raises(RuntimeError):
        in_pytorch(content)
    assert "models/" in refusal(content)


def test_an_archive_saved_under_any_name_is_read(read, tmp_path):
    path = tmp_path / "Modèle 1.0.pt2"
    torch.export.save(torch.export.export(Net().eval(), (X,)), path, extra_files={"é": "note"})

    torch.testing.assert_close(logits(read(path.read_bytes()).graph, X), Net().eval()(X))


def test_names_that_differ_only_in_case_are_refused(refusal, sound):
    twins = [f"data/weights/{name}_0" for name in ("WEIGHT", "Weight", "wEIGHT")]
    doctored = added(sound, dict.fromkeys(twins, bytes(432)))
    reader = torch._C.PyTorchFileReader(io.BytesIO(doctored))

    assert len({reader.get_record_offset(name) for name in (*twins, twins[0].lower())}) == 1
    assert "letter case" in refusal(doctored)


def stored(content):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return result.getvalue()


def test_a_second_zip_directory_is_refused(refusal, sound):
    """Of two archives in a row, `zipfile` reads the last and PyTorch the first."""
    doctored = stored(edited(sound, "weight_0", bytes(432))) + stored(sound)

    assert member(doctored, "data/weights/weight_0") == member(sound, "data/weights/weight_0")
    assert differs_in_pytorch(doctored, sound)
    assert "second zip directory" in refusal(doctored)


def test_a_tensor_marked_as_a_folder_is_refused(refusal, sound):
    content = bytearray(stored(sound))
    # The attributes lie 8 bytes before the name in the zip's directory.
    struct.pack_into("<I", content, content.rindex(b"archive/data/weights/weight_0") - 8, 0x10)

    assert "marked as a folder" in refusal(bytes(content))


def test_another_version_of_the_archive_is_refused(refusal, sound):
    assert "version 0" in refusal(edited(sound, "archive_version", b"1"))


def in_older_layout(content, has_folders, version):
    """With the members that PyTorch 2.8 writes, or without folders as 2.7 and earlier do."""
    program = json.loads(member(content, PROGRAM)) | {"torch_version": version}
    loaded = torch.export.load(io.BytesIO(content))
    parts = json.dumps(program), saved(loaded.state_dict), saved(loaded.constants)
    if has_folders:
        names = PROGRAM, "data/weights/model.pt", "data/constants/model.pt"
        kept = SAMPLES, "archive_format", "archive_version", ".data/version", "byteorder"
        members = dict(zip(names, parts, strict=True)) | {n: member(content, n) for n in kept}
    else:
        names = "exported_program.json", "state_dict.pt", "constants.pt", "example_inputs.pt"
        parts = *parts, member(content, SAMPLES)
        members = {f"serialized_{name}": part for name, part in zip(names, parts, strict=True)}
        members["version"] = "8.7"
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, part in members.items():
            archive.writestr("model/" * has_folders + name, part)
    return result.getvalue()


@pytest.mark.parametrize(
    ("has_folders", "version", "named"),
    [
        (True, "2.8.0+cu128", "2.8.0+cu128"),
        (True, "\x1b[2J", "2.8"),
        (False, "2.7.1", "2.7.1"),
        (False, "", "2.7 or earlier"),
    ],
)
def test_an_older_layout_is_refused_with_its_version_and_a_remedy_that_works(
    read, refusal, sound, tmp_path, has_folders, version, named
):
    old = in_older_layout(sound, has_folders, version)
    (path := tmp_path / "old.pt2").write_bytes(old)

    words = refusal(old)
    assert f"is from PyTorch {named}," in words
    assert "torch.export.load('old.pt2')" in words
    with pytest.raises(InputError) as as_tensors:
        read_tensors([NamedFile(path.name, path)], ModelOptions())
    assert str(as_tensors.value) == words

    torch.export.save(torch.export.load(path), new := io.BytesIO())
    torch.testing.assert_close(logits(read(new.getvalue()).graph, X[:2]), in_pytorch(sound))


def test_a_name_for_both_a_weight_and_a_constant_is_refused(refusal, sound):
    def shadow(document):
        document["config"]["norm.running_var"] = document["config"]["scale"]

    doctored = edited(sound, CONSTANTS, shadow)

    assert differs_in_pytorch(doctored, sound)
    assert "norm.running_var is both" in refusal(doctored)


def test_data_viewed_as_two_types_is_refused(refusal):
    module = Net().eval()
    module.scale = torch.tensor([1, 2, 3, 4], dtype=torch.int32)
    original = exported(module)

    def retype(document):
        scale = document["config"]["scale"]
        first = scale | {"tensor_meta": scale["tensor_meta"] | {"dtype": 7}}
        document["config"] = {"unused": first, "scale": scale}

    doctored = edited(original, CONSTANTS, retype)

    assert differs_in_pytorch(doctored, original)
    assert "scale shares its data" in refusal(doctored)


def test_a_constant_that_pytorch_would_unpickle_is_refused(refusal, sound):
    doctored = edited(
        sound, CONSTANTS, lambda d: d["config"]["scale"].update(path_name="opaque_obj_0")
    )

    assert "opaque_obj_0" in refusal(doctored)


def test_a_tensor_on_the_meta_device_is_refused(refusal, sound):
    def move(document):
        document["config"]["scale"]["tensor_meta"]["device"]["type"] = "meta"

    doctored = edited(sound, CONSTANTS, move)

    assert torch.export.load(io.BytesIO(doctored)).constants["scale"].is_meta
    assert "meta device" in refusal(doctored)


def test_the_last_of_two_equal_keys_counts_as_in_pytorch(read, sound):
    text = member(sound, WEIGHTS).decode()
    config = json.loads(text)["config"]
    again = {"conv.bias": config["first.bias"], "first.bias": config["conv.bias"]}
    doctored = edited(sound, WEIGHTS, f"{text[:-2]}, {json.dumps(again)[1:]}}}".encode())

    assert differs_in_pytorch(doctored, sound)
    torch.testing.assert_close(logits(read(doctored).graph, X[:2]), in_pytorch(doctored))
