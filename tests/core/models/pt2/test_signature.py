"""Programs whose graph and signature disagree, or whose names are not distinct."""

import io
import json

import pytest
import torch

from certmark_core.models.aten.lowering import LOWERINGS, Call, Ref
from certmark_core.models.pt2.calls import changed_in_place
from support.pt2_files import (
    CONSTANTS,
    PROGRAM,
    Net,
    X,
    edited,
    exported,
    in_pytorch,
    member,
)


def graph(program):
    return program["graph_module"]["graph"]


def test_inputs_in_another_order_are_refused(refusal, sound):
    def swap(program):
        inputs = graph(program)["inputs"]
        inputs[2], inputs[3] = inputs[3], inputs[2]

    doctored = edited(sound, PROGRAM, swap)

    with pytest.raises(Exception, match="does not match node name"):
        in_pytorch(doctored)
    assert "inputs are not those" in refusal(doctored)


def test_another_output_is_refused(refusal, sound):
    def earlier(program):
        graph(program)["outputs"] = [{"as_tensor": {"name": "linear"}}]

    doctored = edited(sound, PROGRAM, earlier)

    with pytest.raises(Exception, match="User output linear"):
        in_pytorch(doctored)
    assert "output is not that" in refusal(doctored)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("p_conv_bias", "two values"), ("a b", "cannot use"), ("torch", "cannot use")],
)
def test_a_doubled_or_unusable_name_is_refused(refusal, sound, name, cause):
    text = member(sound, PROGRAM).replace(b'"p_norm_bias"', json.dumps(name).encode())

    assert cause in refusal(edited(sound, PROGRAM, text))


def test_a_buffer_that_is_not_where_pytorch_looks_is_refused(refusal, sound):
    def unlist(program):
        specs = program["graph_module"]["signature"]["input_specs"]
        next(spec["buffer"] for spec in specs if "buffer" in spec)["persistent"] = False

    assert "missing from data/constants/" in refusal(edited(sound, PROGRAM, unlist))


class Counting(Net):
    """Its output depends on how often it has been called."""

    def __init__(self, twin):
        super().__init__()
        self.register_buffer("calls", torch.ones(4, dtype=torch.int64), persistent=False)
        self.twin = torch.ones(4, dtype=torch.int64) if twin else None

    def forward(self, x):
        y = super().forward(x) * (self.calls if self.twin is None else self.twin)
        self.calls.add_(1)
        return y


def test_a_call_is_taken_to_write_only_if_its_schema_says_so():
    checked = []
    for plain in LOWERINGS:
        name, overload = plain.split(".")
        for each in (name, f"{name}_"):
            if op := getattr(getattr(torch.ops.aten, each, None), overload, None):
                call = Call(f"{each}.{overload}", {"self": Ref("x")}, ("y",))
                assert bool(changed_in_place(call)) == op._schema.is_mutable, call.target
                checked.append(call.target)

    assert {"__or__.Tensor", "add_.Tensor"} <= set(checked)


def test_a_count_that_is_read_on_the_left_of_an_or_is_refused(refusal):
    class Either(Counting):
        def forward(self, x):
            y = Net.forward(self, x) * (self.calls | self.twin)
            self.calls.add_(1)
            return y

    assert "b_calls, which it changes in place" in refusal(exported(Either(True).eval()))


@pytest.mark.parametrize("twin", [False, True])
def test_a_count_that_is_both_read_and_changed_is_refused(refusal, twin):
    content = exported(Counting(twin).eval())
    if twin:
        content = edited(content, CONSTANTS, share_data)
    module = torch.export.load(io.BytesIO(content)).module()

    assert not torch.allclose(module(X[:2]), module(X[:2]))
    assert "b_calls, which it changes in place" in refusal(content)


def share_data(document):
    config = document["config"]
    config["spare"], config["twin"] = config["twin"], config["calls"]
