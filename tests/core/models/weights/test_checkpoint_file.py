import argparse
import collections
import io
import os
import pathlib
import pickle
import pickletools
import sys
import tarfile
import types
import zipfile

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from certmark_core.models.weights import checkpoint_file
from support.model_files import assert_computes, codes, mlp, read, refusal

either_format = pytest.mark.parametrize("old", [False, True], ids=["zip", "pre-1.6"])


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@either_format
def test_a_training_scripts_checkpoint_is_read(files, old):
    module = mlp(6, 5, 3)
    optimiser = torch.optim.Adam(module.parameters())
    module(torch.ones(1, 6)).sum().backward()
    optimiser.step()
    content = {
        "model": module.state_dict(),
        "optimizer": optimiser.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimiser, [3]).state_dict(),
        "args": argparse.Namespace(rate=0.1, data=pathlib.Path("data"), device=torch.device("cpu")),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "random": (torch.get_rng_state(), np.random.RandomState(0).get_state()),
        "version": torch.__version__,
    }

    model = read(files.checkpoint(content, old=old), architecture="mlp")

    assert_computes(model.graph, module)
    [ignored] = [r.message for r in model.info.repairs if r.code == "extras_ignored"]
    assert "optimizer, scheduler, args, best" in ignored


def test_scalars_of_numpy_1_are_read(files):
    module = mlp(6, 3)
    saved = files.checkpoint({"model": module.state_dict(), "best": np.float64(1)}, old=True)
    content = saved.path.read_bytes()
    assert b"numpy._core.multiarray" in content

    model = read(files.raw(content.replace(b"numpy._core.", b"numpy.core.")), architecture="mlp")

    assert_computes(model.graph, module)


def test_a_lightning_checkpoint_is_read(files, monkeypatch):
    home = types.ModuleType("lightning.fabric.utilities.data")
    home.AttributeDict = type("AttributeDict", (dict,), {"__module__": home.__name__})
    module = mlp(6, 5, 3)
    content = {
        "state_dict": module.state_dict(prefix="net."),
        "optimizer_states": [torch.optim.SGD(module.parameters()).state_dict()],
        "hyper_parameters": home.AttributeDict(rate=0.1),
        "callbacks": {"ModelCheckpoint{'monitor': None}": {"best_model_score": torch.tensor(1.0)}},
    }
    with monkeypatch.context() as patch:
        for name in ("lightning", home.__name__):
            patch.setitem(sys.modules, name, home)
        file = files.checkpoint(content)

    model = read(file, architecture="mlp")

    assert_computes(model.graph, module)
    assert "net.0.weight" in model.graph.weights
    assert "unwrapped" in codes(model.info.repairs)


@either_format
def test_a_pickle_that_would_run_code_leaves_no_trace(files, tmp_path, old):
    trace = tmp_path / "trace"
    file = files.checkpoint({**mlp(4, 2).state_dict(), "x": Calls(os.mkdir, str(trace))}, old=old)

    assert "mkdir" in refusal(file, "unsafe_file", architecture="mlp")
    assert not trace.exists()
    # The control: this very file does act, when it is loaded the unsafe way.
    torch.load(file.path, weights_only=False)
    assert trace.exists()


def test_the_loader_runs_no_code_even_without_our_listing(files, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "_refuse_code", lambda *_: None)
    trace = tmp_path / "trace"

    refusal(files.checkpoint({"x": Calls(os.mkdir, str(trace))}), "damaged_file")

    assert not trace.exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_bare_pickle_is_refused_unopened(files, tmp_path, protocol):
    trace = tmp_path / "trace"

    refusal(files.raw(pickle.dumps(Calls(os.mkdir, str(trace)), protocol)), "unsafe_file")

    assert not trace.exists()


@either_format
def test_protocol_4_is_named(files, old):
    file = files.checkpoint(mlp(4, 2).state_dict(), old=old, pickle_protocol=4)

    assert "protocol 4" in refusal(file, "unsafe_file", architecture="mlp")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["TorchScript", "pickled module", "pre-1.6 pickled module"])
def test_whole_modules_are_refused_with_two_lines_that_work(files, tmp_path, monkeypatch, kind):
    module = mlp(4, 3, 2)
    if kind == "TorchScript":
        file = files.raw(torch.jit.trace(module, torch.ones(1, 4)).save_to_buffer())
    else:
        file = files.checkpoint(module, old=kind.startswith("pre"))

    text = refusal(file, "unsafe_file")

    assert kind.removeprefix("pre-1.6 ") in text
    lines = [line.strip() for line in text.splitlines() if line.startswith("  ")]
    assert len(lines) == 2
    monkeypatch.chdir(tmp_path)
    exec("\n".join(lines), {"torch": torch, "model": module, "example_batch": torch.ones(2, 4)})
    assert_computes(read(files.raw((tmp_path / "model.pt2").read_bytes())).graph, module)


@either_format
def test_an_expanded_view_is_counted_before_it_is_copied(files, old):
    file = files.checkpoint({"fc.weight": torch.ones(1).expand(100_000, 100_000)}, old=old)

    assert "10,000,000,000 elements" in refusal(file, "too_large", architecture="mlp")


@pytest.mark.parametrize("constructor", [bytearray, torch.Tensor, torch.FloatTensor])
def test_constructors_that_allocate_are_never_called(files, constructor):
    refusal(files.checkpoint({"x": Calls(constructor, 8)}), "unsafe_file")


def test_the_unpacked_size_is_limited(files, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "MAX_UNPACKED_BYTES", 10_000)

    assert "unpacked" in refusal(files.checkpoint(mlp(100, 100).state_dict()), "too_large")


def test_a_flipped_bit_in_a_weight_fails_the_checksum(files):
    state = mlp(6, 3).state_dict()
    content = bytearray(files.checkpoint(state).path.read_bytes())
    content[content.index(state["0.weight"].numpy().tobytes())] ^= 1

    assert "checksum" in refusal(files.raw(content), "damaged_file", architecture="mlp")


def test_a_tensor_marked_as_a_folder_is_refused(files):
    marked = files.new("model.pt")
    with (
        zipfile.ZipFile(files.checkpoint(mlp(6, 3).state_dict()).path) as source,
        zipfile.ZipFile(marked.path, "w") as target,
    ):
        for record in source.infolist():
            content = source.read(record)
            record.external_attr = 0x10 if record.filename.endswith("data/0") else 0
            target.writestr(record, content)

    refusal(marked, "damaged_file", architecture="mlp")


def test_a_tensor_with_no_bytes_in_an_old_file_is_never_read_from_stale_memory(files):
    stream = io.BytesIO(files.checkpoint(mlp(3, 2).state_dict(), old=True).path.read_bytes())
    for _ in range(4):
        list(pickletools.genops(stream))
    no_storages = stream.getvalue()[: stream.tell()] + pickle.dumps([], 2)

    assert "no values" in refusal(files.raw(no_storages), "damaged_file", architecture="mlp")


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


def test_reading_leaves_pytorchs_allow_list_alone(files):
    file = files.checkpoint(mlp(3, 2).state_dict())
    read(file, architecture="mlp")
    before = set(torch.serialization.get_safe_globals())

    read(file, architecture="mlp")

    assert set(torch.serialization.get_safe_globals()) == before
    assert not any(isinstance(entry, tuple) and "numpy" in entry[1] for entry in before)


def test_a_repacked_checkpoint_is_read_only_if_pytorch_could_read_it(files):
    module = mlp(6, 3)

    def repacked(compression):
        file = files.new("model.pt")
        with (
            zipfile.ZipFile(files.checkpoint(module.state_dict()).path) as source,
            zipfile.ZipFile(file.path, "w", compression) as target,
        ):
            for name in source.namelist():
                target.writestr(name, source.read(name))
        return file

    assert_computes(read(repacked(zipfile.ZIP_DEFLATED), architecture="mlp").graph, module)
    assert "compressed" in refusal(repacked(zipfile.ZIP_BZIP2), "damaged_file")
