"""The pickle of example inputs. Those that run code make a folder or print a number."""

import contextlib
import io
import struct

import pytest
import torch
from torch import nn

from certmark_core.graph.interpreter import logits
from support.pt2_files import SAMPLES, Net, X, edited, in_pytorch, member, saved


def text(value):
    return b"X" + struct.pack("<I", len(value.encode())) + value.encode()


@pytest.mark.parametrize(
    ("naming", "zipped"),
    [
        (b"cos\nmkdir\n", True),
        (text("os") + text("mkdir") + b"\x93", True),
        (b"cos\nmkdir\n", False),
    ],
    ids=["global", "stack_global", "bare"],
)
def test_a_pickle_that_pytorch_would_run_is_refused(refusal, sound, tmp_path, naming, zipped):
    marker = tmp_path / "ran"
    pickled = b"\x80\x02" + naming + text(str(marker)) + b"\x85R."
    samples = edited(member(sound, SAMPLES), "data.pkl", pickled) if zipped else pickled
    doctored = edited(sound, SAMPLES, samples)

    assert ("os.mkdir" if zipped else "bare pickle") in refusal(doctored)
    assert not marker.exists()
    with contextlib.suppress(Exception):
        in_pytorch(doctored)
    assert marker.exists()


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n}b.", "opcode BUILD"),
        (b"\x80\x02\x82\x01.", "opcode EXT1"),
        (b"\x80\x02(ios\ngetcwd\n.", "opcode INST"),
        (b"\x80\x04\x95" + struct.pack("<Q", 3) + text("four") + b".", "broken frames"),
    ],
)
def test_opcodes_that_no_export_writes_are_refused(refusal, sound, pickled, cause):
    samples = edited(member(sound, SAMPLES), "data.pkl", pickled)

    assert cause in refusal(edited(sound, SAMPLES, samples))


def test_a_pickle_before_the_zip_is_refused(refusal, sound):
    """`torch.load` tells the format from the first bytes, and `zipfile` from the last."""
    assert "stray bytes" in refusal(edited(sound, SAMPLES, b"\x80\x02N." + member(sound, SAMPLES)))


def test_a_key_that_pytorch_would_run_is_refused(refusal, sound, capsys):
    key = '"+str(print(6*7))+"'
    doctored = edited(sound, SAMPLES, saved((({key: X[:2]},), {})))

    assert "as code" in refusal(doctored)
    in_pytorch(doctored)
    assert "42" in capsys.readouterr().out


def marked(x):
    torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
    return x


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("prepare", [torch.clone, nn.Parameter, marked, None])
def test_ordinary_examples_are_read(read, prepare, protocol):
    program = torch.export.export(Net().eval(), ((prepare or torch.clone)(X.clone()),))
    if prepare is None:
        program.example_inputs = None
    torch.export.save(program, content := io.BytesIO(), pickle_protocol=protocol)

    torch.testing.assert_close(logits(read(content.getvalue()).graph, X), Net().eval()(X))
