"""Random programs that share memory, write in place and mix types, against PyTorch's own run."""

import random
from collections import Counter

import pytest
import torch

from certmark_core.graph.operators import RULES
from certmark_core.graph.trace import Trace, Value
from certmark_core.models.aten.lowering import Call, Ref, lower
from certmark_core.schemas.errors import InputError

WHOLES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool


def part(draw):
    start = draw.randrange(3)
    ends = {"start": start, "end": start + draw.choice([2, 2, 2, 1, 4])}
    return {"dim": draw.choice([0, 1, -1]), "step": draw.choice([1, 1, 1, 2]), **ends}


def sharing_memory(draw, pick):
    binary = f"{draw.choice(['add_', 'sub_', 'mul_', 'add'])}.Tensor"
    return draw.choice(
        [
            *[("slice.Tensor", part(draw))] * 5,
            *[(binary, {"other": pick()})] * 4,
            *[("copy_.default", {"src": pick()})] * 2,
            ("addcmul_.default", {"tensor1": pick(), "tensor2": pick()}),
            ("add_.Tensor", {"other": 1}),
            ("type_as.default", {"other": pick()}),
            ("select.int", {"dim": 1, "index": 0}),
            ("expand.default", {"size": [4, 4]}),
            ("reshape.default", {"shape": draw.choice([[-1, 2], [-1, 4]])}),
            ("unsqueeze_.default", {"dim": 0}),
            ("to.dtype", {"dtype": torch.float32}),
            ("roll.default", {"shifts": [0], "dims": [0]}),
            ("pad.default", {"pad": draw.choice([[0, 0], [-1, 0]])}),
            ("repeat.default", {"repeats": [1, 1]}),
            *((f"{name}.default", {}) for name in ("t", "t_", "squeeze_", "contiguous", "detach_")),
            *((f"{name}.default", {}) for name in ("relu_", "neg_", "clone", "tanh")),
        ]
    )


def mixing_types(draw, pick):
    name, number = (
        draw.choice(["add", "sub", "mul", "add_", "mul_"]),
        draw.choice([2, -2, 100, 300]),
    )
    return draw.choice(
        [
            (f"{name}.Tensor", {"other": pick()}),
            (f"{name}.Tensor", {"other": number}),
            (f"{draw.choice(['add', 'sub'])}.Tensor", {"other": pick(), "alpha": number}),
            ("rsub.Scalar", {"other": 1, "alpha": number}),
            ("addcmul.default", {"tensor1": pick(), "tensor2": pick(), "value": number}),
            (f"{draw.choice(['maximum', 'minimum'])}.default", {"other": pick()}),
            ("div.Tensor", {"other": number}),
            ("sum.default", {"dtype": draw.choice([None, *WHOLES])}),
            ("cumsum.default", {"dim": 0}),
            ("pow.Tensor_Scalar", {"exponent": draw.choice([2, 3, 2.0])}),
            ("clamp.default", {"min": draw.choice([0, 0.0, 1.5])}),
            (f"{draw.choice(['lt', 'eq', 'ge'])}.Scalar", {"other": number}),
            ("to.dtype", {"dtype": draw.choice(WHOLES)}),
            ("fill.Scalar", {"value": 100}),
            ("linalg_vector_norm.default", {}),
            ("matmul.default", {"other": pick()}),
            ("prelu.default", {"weight": pick()}),
            *((f"{each}.default", {}) for each in ("neg", "abs", "square", "relu", "relu6")),
            *((f"{each}.default", {}) for each in ("clone", "sign", "bitwise_not", "ones_like")),
        ]
    )


def program(seed, choose):
    """The calls that PyTorch accepts, what they start from, and each value when all have run."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    given = {"x": torch.randn(4, 4, generator=generator)}
    for name in "abc" * (choose is mixing_types):
        numbers = torch.randint(-128, 128, draw.choice([(), (4,)]), generator=generator)
        given[name] = (numbers * draw.choice([1, 1, 2**24, 2**56])).to(draw.choice(WHOLES))
    calls = [Call("clone.default", {"self": Ref(name)}, (f"{name}0",)) for name in given]

    def run(calls):
        values = {name: each.clone() for name, each in given.items()}
        for call in calls:
            name, overload = call.target.split(".")
            looked_up = {
                key: values[each.name] if isinstance(each, Ref) else each
                for key, each in call.arguments.items()
            }
            values[call.outputs[0]] = getattr(getattr(torch.ops.aten, name), overload)(**looked_up)
        return values

    def pick():
        return Ref(draw.choice(calls).outputs[0])

    for number in range(draw.choice([4, 7, 10])):
        target, arguments = choose(draw, pick)
        call = Call(target, {"self": pick(), **arguments}, (f"v{number}",))
        try:
            run([*calls, call])
        except (RuntimeError, IndexError):
            continue
        calls.append(call)
    return calls, given, run(calls)


def ours(calls, given, name):
    trace = Trace((4, 4), 1)
    result = lower(trace, calls, given | {"x": trace.input}, name)
    if not isinstance(result, Value):
        return result
    values = {**trace.constants, trace.input.name: given["x"], None: None}
    for node in trace.nodes.values():
        values[node.name] = RULES[node.op](*(values[each] for each in node.inputs), **node.attrs)
    return values[result.name]


@pytest.mark.parametrize("choose", [sharing_memory, mixing_types])
def test_every_value_is_pytorchs_or_is_refused(choose):
    counts = Counter()
    for seed in range(800):
        calls, given, wanted = program(seed, choose)
        for (name,) in (call.outputs for call in calls):
            try:
                found = ours(calls, given, name)
            except InputError:
                counts["refused"] += 1
                continue
            counts["read"] += 1
            # Far more than float32 rounds, and far less than a wrap or a wrong element changes.
            near = 1e-4 * float(wanted[name].double().abs().nan_to_num(0, 0).sum())
            torch.testing.assert_close(
                found.double(), wanted[name].double(), atol=near, rtol=0, msg=f"{seed}: {name}"
            )
    assert counts["read"] > counts["refused"] / 4


@pytest.mark.parametrize(("start", "is_read"), [(0, True), (1, False), (2, True)])
def test_a_slice_may_be_added_in_place_to_itself_or_to_one_that_lies_apart(start, is_read):
    x = torch.arange(16.0).view(4, 4)
    calls = [
        Call("clone.default", {"self": Ref("x")}, ("h",)),
        Call("slice.Tensor", {"self": Ref("h"), "dim": 1, "start": 0, "end": 2}, ("a",)),
        Call(
            "slice.Tensor", {"self": Ref("h"), "dim": 1, "start": start, "end": start + 2}, ("b",)
        ),
        Call("add_.Tensor", {"self": Ref("b"), "other": Ref("a")}, ("sum",)),
    ]
    if not is_read:
        with pytest.raises(InputError, match="overlaps"):
            ours(calls, {"x": x}, "h")
        return
    wanted = x.clone()
    wanted[:, start : start + 2] += x[:, :2]
    assert torch.equal(ours(calls, {"x": x}, "h"), wanted)


@pytest.mark.parametrize("operand", ["mat1", "mat2"])
@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("clone.default", {}),
        ("alias.default", {}),
        ("view.default", {"size": [4, 4]}),
        ("slice.Tensor", {"dim": 1, "start": 0, "end": 4}),
    ],
)
def test_a_product_in_place_may_not_read_what_it_writes(operand, target, more):
    x = torch.arange(16.0).view(4, 4)
    factors = {"mat1": Ref("x"), "mat2": Ref("x"), operand: Ref("other")}
    calls = [
        Call("clone.default", {"self": Ref("x")}, ("h",)),
        Call(target, {"self": Ref("h"), **more}, ("other",)),
        Call("addmm_.default", {"self": Ref("h"), **factors}, ("sum",)),
    ]
    if target == "clone.default":
        assert torch.equal(ours(calls, {"x": x}, "sum"), x + x @ x)
    else:
        with pytest.raises(InputError, match="overlaps"):
            ours(calls, {"x": x}, "sum")


def test_a_weight_cannot_be_changed_through_a_conversion_to_its_own_type():
    trace = Trace((4, 4), 1)
    calls = [
        Call("type_as.default", {"self": Ref("w"), "other": Ref("x")}, ("same",)),
        Call("add_.Tensor", {"self": Ref("same"), "other": Ref("x")}, ("sum",)),
    ]
    with pytest.raises(InputError, match="weight or buffer that it changes in place"):
        lower(trace, calls, {"x": trace.input, "w": trace.weight("w", torch.ones(4, 4))}, "sum")
