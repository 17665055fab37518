import argparse
import collections
import io
import os
import pathlib
import pickle
import pickletools
import sys
import types
import zipfile

import numpy as np
import pytest
import torch

from certmark_core.models.weights import checkpoint_file
from support.model_files import Calls, assert_computes, codes, either_format, mlp, read, refusal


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
