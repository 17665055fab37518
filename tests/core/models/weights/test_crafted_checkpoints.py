"""Checkpoints that are written so that PyTorch finds other weights in them than we would."""

import argparse
import collections
import io
import pickle
import tarfile
import types
import zipfile

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from support.model_files import Calls, assert_computes, either_format, mlp, read, refusal


def test_a_negated_view_is_no_second_name(files):
    state = mlp(4, 4, 4).state_dict()
    file = files.checkpoint(state | {"2.weight": state["0.weight"]._neg_view()})
    (loaded := mlp(4, 4, 4, seed=1)).load_state_dict(torch.load(file.path, weights_only=True))
    assert torch.equal(loaded[0].weight, -loaded[2].weight)

    assert_computes(read(file, architecture="mlp").graph, loaded)


class WithAttributes:
    def __init__(self, kind, entries, **attributes):
        self.parts = kind, (), attributes, None, iter(entries.items())

    def __reduce__(self):
        return self.parts


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.Counter])
@pytest.mark.parametrize("method", ["data_ptr", "is_neg", "keys", "values", "harmless"])
def test_no_attribute_may_hide_a_method(files, kind, method):
    state = (module := mlp(4, 4, 4)).state_dict(keep_vars=True)
    for tensor in state.values():
        setattr(tensor, "harmless" if hasattr(dict, method) else method, torch.Size)
    file = files.checkpoint(WithAttributes(kind, state, **{method: torch.Size}))

    if method == "harmless":
        assert_computes(read(file, architecture="mlp").graph, module)
    else:
        assert method in refusal(file, "damaged_file", architecture="mlp")


def old_format(files, **offsets):
    """Matrices of 4×4 in the numbers 0 to 299. An offset is a `range` for a view of the storage."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each):
            if each is bytearray:
                return "storage", torch.ByteStorage, "byte", "cpu", 1, None
            if isinstance(each, range):
                view = (str(each.start), each.start, len(each)) if len(each) < 300 else None
                return "storage", torch.FloatStorage, "whole", "cpu", 300, view
            return None

    stream, state = io.BytesIO(), {}
    for name, at in offsets.items():
        place = (at, 0) if isinstance(at, range) else (range(300), at)
        state[f"{name}.weight"] = Calls(torch._utils._rebuild_tensor, *place, (4, 4), (4, 1))
    for each in (torch.serialization.MAGIC_NUMBER, 1001, {}, state, ["whole"]):
        Pickler(stream, 2).dump(each)
    stream.write(np.int64(300).tobytes() + np.arange(300, dtype="f").tobytes())
    return files.raw(stream.getvalue())


def test_storages_are_weighed_against_the_file_in_bytes(files):
    """The file has more bytes than the storage has elements, but not four times as many."""
    cut = old_format(files, fc1=0, fc2=16).path.read_bytes()[:-600]
    assert 300 < len(cut) < 4 * 300

    assert "larger than the file" in refusal(files.raw(cut), "damaged_file", architecture="mlp")


def test_no_storage_is_a_part_of_another(files):
    whole, over = old_format(files, fc1=0, fc2=16), old_format(files, fc1=0, fc2=range(15, 31))
    assert torch.load(over.path, weights_only=True)["fc2.weight"][0, 0] == 15

    assert read(whole, architecture="mlp").graph.weights["fc2.weight"][0, 0] == 16
    assert "storage in an unusual way" in refusal(over, "damaged_file", architecture="mlp")


def test_no_offset_is_taken_from_memory_that_is_not_filled_yet(files):
    unfilled = Calls(torch._utils._rebuild_tensor, bytearray, 0, (), ())
    file = old_format(files, fc1=280, fc2=unfilled)
    assert torch.load(file.path, weights_only=True)["fc2.weight"].shape == (4, 4)

    assert "plain numbers" in refusal(file, "damaged_file", architecture="mlp")


@pytest.mark.parametrize(
    "content",
    [
        lambda real, decoy: {"last": real, "model": real, "model.": decoy},
        lambda real, decoy: {"last": real, "model": real} | {f"model.{n}": decoy[n] for n in decoy},
        lambda real, decoy: {
            "model.": decoy,
            "history": {str(at): {"confusion": torch.eye(2)} for at in range(99)},
            "model": real,
        },
        lambda real, decoy: {"model.": decoy, "model": real | {"param_groups": []}},
        lambda real, decoy: WithAttributes(
            collections.OrderedDict, {"model": decoy, Calls(TorchVersion, "model"): real}
        ),
    ],
)
def test_a_key_leads_to_no_other_weights_than_those_read(files, content):
    real, decoy = (mlp(4, 4, seed=seed).state_dict() for seed in range(2))
    file = files.checkpoint(content(real, decoy))
    loaded = torch.load(file.path, weights_only=False)["model"]
    assert torch.equal(loaded["0.weight"], real["0.weight"])

    refusal(file, "several_candidates", architecture="mlp", checkpoint_key="model")


def test_a_default_dictionary_keeps_the_entries_that_it_starts_with(files):
    class Started:
        def __reduce__(self):
            first, later = {"0.bias": state["0.bias"]}, [("0.weight", state["0.weight"])]
            return collections.defaultdict, (None, first), None, None, iter(later)

    state = (module := mlp(4, 4)).state_dict()

    assert_computes(read(files.checkpoint(Started()), architecture="mlp").graph, module)


class Built:
    """An object that is given each of the states in turn."""

    def __init__(self, made, *states):
        self.made, self.states = made, states


class Building(pickle._Pickler):
    def save(self, each, save_persistent_id=True):
        if not isinstance(each, Built):
            return super().save(each, save_persistent_id)
        self.save(each.made)
        for state in each.states:
            self.save(state)
            self.write(pickle.BUILD)
        return None


def saved_as_built(files, content, old):
    module = types.ModuleType("building")
    module.Pickler, module.dump = Building, pickle.dump
    return files.checkpoint(content, old=old, pickle_module=module)


def no_parameter():
    return Calls(torch._utils._rebuild_parameter, None, False, collections.OrderedDict())


def grown(empty, *before):
    return Built(empty, *before, (empty, 0, (4,), (1,)))


def on_a_false_storage():
    holder = {"dtype": torch.float32, "_untyped_storage": no_parameter()}
    storage = Built(collections.OrderedDict(), holder)
    return Calls(torch._utils._rebuild_tensor, storage, 0, (4,), (1,))


@either_format
@pytest.mark.parametrize(
    "bias", [lambda: grown(torch.zeros(1), ()), lambda: grown(no_parameter()), on_a_false_storage]
)
def test_no_tensor_holds_memory_that_is_not_from_the_file(files, bias, old):
    file = saved_as_built(files, {"0.weight": torch.eye(4), "0.bias": bias()}, old)
    assert torch.load(file.path, weights_only=True)["0.bias"].shape == (4,)

    assert "its pickle" in refusal(file, "damaged_file", architecture="mlp")


@either_format
def test_no_extra_rewrites_the_weights_while_they_load(files, old):
    state = {"0.weight": torch.eye(4)}
    extra = Built(argparse.Namespace(), (None, {"__dict__": state}), {"0.weight": -torch.eye(4)})
    file = saved_as_built(files, {"model": state, "args": extra}, old)
    assert torch.load(file.path, weights_only=False)["model"]["0.weight"][0, 0] == -1

    assert "sets attributes" in refusal(file, "damaged_file", architecture="mlp")


@either_format
@pytest.mark.parametrize("device", ["cuda:1", "meta"])
def test_weights_may_be_from_any_device_that_holds_values(files, monkeypatch, device, old):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: device)
    file = files.checkpoint((module := mlp(4, 4)).state_dict(), old=old)

    if device == "meta":
        assert "meta device" in refusal(file, "damaged_file", architecture="mlp")
    else:
        assert_computes(read(file, architecture="mlp").graph, module)


def test_a_record_that_is_shorter_than_its_storage_is_refused(files):
    with (
        zipfile.ZipFile(files.checkpoint(mlp(4, 4).state_dict()).path) as whole,
        zipfile.ZipFile(stream := io.BytesIO(), "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])

    refusal(files.raw(stream.getvalue()), "damaged_file", architecture="mlp")


def test_the_pickle_that_is_checked_is_the_one_that_is_loaded(files):
    """PyTorch takes no notice of a name's letter case."""
    states = [{"0.weight": torch.eye(4)}, {"0.weight": torch.eye(4).T}]
    plain, other = (zipfile.ZipFile(files.checkpoint(each).path) for each in states)
    with plain, other, zipfile.ZipFile(stream := io.BytesIO(), "w") as both:
        records = [(name, plain.read(name)) for name in plain.namelist()]
        records.insert(1, ("archive/DATA.PKL", other.read("archive/data.pkl")))
        for record in records:
            both.writestr(*record)
    file = files.raw(stream.getvalue())

    assert not torch.load(file.path, weights_only=True)["0.weight"].is_contiguous()

    assert "another pickle" in refusal(file, "damaged_file", architecture="mlp")


def test_a_pickle_cannot_ask_for_a_huge_table_of_objects(files):
    start = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)
    huge = pickle.NONE + pickle.LONG_BINPUT + b"\xff" * 4 + pickle.STOP

    assert "more objects" in refusal(files.raw(start + huge), "damaged_file", architecture="mlp")


@pytest.mark.parametrize(
    ("key", "rival"),
    [
        ("state.net", lambda real: {"state": real | {"param_groups": 0}}),
        ("folds.0.net", lambda real: {"folds": {0: real}}),
        ("folds.0.net", lambda real: {"folds": [real]}),
        ("state.net", lambda real: {"state": Calls(dict, list(real.items()))}),
    ],
)
def test_a_key_leads_into_the_names_of_no_other_weights(files, key, rival):
    decoy = mlp(4, 4).state_dict()
    real = {f"net.{name}": -each for name, each in decoy.items()}
    assert read(files.checkpoint({key: decoy}), architecture="mlp", checkpoint_key=key)

    file = files.checkpoint(rival(real) | {key: decoy})

    refusal(file, "several_candidates", architecture="mlp", checkpoint_key=key)


def test_every_spelling_of_a_key_has_one_plainest_form(files):
    def forms(content, *keys):
        file = files.checkpoint(content)
        return {
            read(file, architecture="mlp", checkpoint_key=key).info.plainest_key for key in keys
        }

    one, other = (
        {f"a.b.{name}": each for name, each in mlp(4, 4, 4, seed=seed).state_dict().items()}
        for seed in range(2)
    )

    assert forms([one], None, "0", "0.a", "0.a.", "0.a.b") == {""}
    averaged = {f"module.{name}": each for name, each in one.items()}
    assert forms(averaged | {"n_averaged": torch.tensor(3)}, None, "module") == {""}
    assert forms({"model": one, "model.config": {}, "model.loss": torch.ones(1)}, "model") == {""}
    assert forms([one, other], "0", "0.a", "0.a.b", "1") == {"0.a.b", "1.a.b"}


def test_an_old_file_that_is_a_tar_archive_too_is_refused(files):
    stream = io.BytesIO(files.checkpoint(mlp(4, 4).state_dict(), old=True).path.read_bytes())
    magic = pickle.dumps(pickle.load(stream), 2)
    # The rest of the first block hides in the second pickle, as a text that is never used.
    start = magic + pickle.PROTO + b"\x02" + pickle.SHORT_BINSTRING + b"\xff"
    block = bytearray(tarfile.TarInfo("x").tobuf(tarfile.USTAR_FORMAT))
    block[: len(start)] = start
    at = len(start) + 255
    block[at : at + 2] = pickle.SHORT_BINSTRING + bytes([510 - at - 128])
    block[384:386] = pickle.SHORT_BINSTRING + bytes([126])
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(block)
    file = files.raw(bytes(block) + stream.read()[2:])
    assert tarfile.is_tarfile(file.path)

    assert "tar archive" in refusal(file, "damaged_file", architecture="mlp")


def test_weights_may_lie_under_a_number(files):
    folds = {at: mlp(4, 4, seed=at).state_dict() for at in (1, 2)}
    model = read(files.checkpoint({"folds": folds}), architecture="mlp", checkpoint_key="folds.2")

    assert_computes(model.graph, mlp(4, 4, seed=2))


def test_a_name_is_checked_wherever_it_is_split(files):
    state = mlp(4, 4).state_dict(keep_vars=True)
    state["0.weight"].data_ptr = torch.Size
    whole = files.checkpoint(state, old=True).path.read_bytes()
    file = files.raw(whole.replace(b"torch._utils\n", b"torch\n_utils."))
    assert torch.load(file.path, weights_only=True)["0.weight"].data_ptr is torch.Size

    assert "data_ptr" in refusal(file, "damaged_file", architecture="mlp")


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.Counter])
def test_no_dictionary_is_made_from_a_set(files, kind):
    pairs = [("0.weight", torch.eye(4)), ("0.weight", -torch.eye(4))]

    for entries in (Calls(set, pairs), [Calls(set, list(pairs[0]))]):
        file = files.checkpoint(Calls(kind, entries))
        assert "fills a dictionary" in refusal(file, "damaged_file", architecture="mlp")


def test_python_2s_dictionaries_and_names_are_read(files):
    pairs = list(map(list, (module := mlp(4, 4)).state_dict().items()))
    extras = {"epochs": range(3), "notes": collections.defaultdict(str), "raw": b"\xff"}
    file = files.checkpoint({"model": Calls(collections.OrderedDict, pairs), **extras})

    assert_computes(read(file, architecture="mlp").graph, module)


def test_no_packed_pair_stands_in_for_a_layers_own_weights(files):
    packed = {"0._packed_params._packed_params": (torch.eye(4), None)}
    file = files.checkpoint((module := mlp(4, 4)).state_dict() | packed)

    assert_computes(read(file, architecture="mlp").graph, module)
