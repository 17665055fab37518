"""Nodes whose arguments or outputs PyTorch would bind otherwise than by their names."""

import pytest
import torch

from certmark_core.graph.interpreter import logits
from support.pt2_files import PROGRAM, Net, X, differs_in_pytorch, edited, exported, in_pytorch


def end(x):
    x = x.clamp(-9.0, 0.1)
    return torch.add(x, 1, alpha=3).flip(1).relu()


@pytest.fixture(scope="module")
def original():
    return exported(Net(end).eval())


def with_node(content, target, edit):
    def edit_node(program):
        edit(next(n for n in program["graph_module"]["graph"]["nodes"] if target in n["target"]))

    return edited(content, PROGRAM, edit_node)


def named(name, kind=2, **value):
    return {"name": name, "arg": value, "kind": kind}


def test_a_gap_among_positional_arguments_is_refused(refusal, original):
    """PyTorch takes the upper limit for the lower one."""
    doctored = with_node(original, "clamp", lambda node: node["inputs"].pop(1))

    assert differs_in_pytorch(doctored, original)
    assert "max in the place of another" in refusal(doctored)


def test_an_argument_outside_the_schema_is_refused(refusal, original):
    """Our lowerings know `self` as `x`. PyTorch drops that argument."""
    extra = named("x", as_tensor={"name": "linear"})
    doctored = with_node(original, "flip", lambda node: node["inputs"].append(extra))

    assert not differs_in_pytorch(doctored, original)
    assert "unknown argument x" in refusal(doctored)


def test_a_number_declared_as_a_truth_value_is_refused(refusal, original):
    def with_alpha(value):
        return with_node(original, "add", lambda node: node["inputs"][2].update(arg=value))

    doctored = with_alpha({"as_bool": 3})

    assert differs_in_pytorch(doctored, with_alpha({"as_int": 1}))
    assert "gives 3 where it declares bool" in refusal(doctored)


def test_a_number_in_the_place_of_a_type_is_refused(refusal, original):
    extra = named("dtype", as_int=0)
    doctored = with_node(original, "mean", lambda node: node["inputs"].append(extra))

    assert "dtype a value of the wrong type" in refusal(doctored)


def test_a_memory_format_in_the_place_of_a_number_is_refused(refusal):
    original = exported(Net(lambda x: x[:, 0:3]).eval())
    start = {"as_memory_format": 2}
    doctored = with_node(original, "slice", lambda node: node["inputs"][2].update(arg=start))

    with pytest.raises(RuntimeError, match="memory_format"):
        in_pytorch(doctored)
    assert "start a value of the wrong type" in refusal(doctored)


def test_one_tensor_listed_as_several_is_refused(refusal, original):
    def listed(node):
        node.update(name="rows", outputs=[{"as_tensors": [node["outputs"][0]["as_tensor"]]}])

    doctored = with_node(original, "flip", listed)

    assert differs_in_pytorch(doctored, original)
    assert "does not list the outputs" in refusal(doctored)


def test_arguments_of_a_python_operator_out_of_order_are_refused(refusal):
    module = Net(lambda x: x * (x.shape[0] - 7)).eval()
    original = exported(module, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    doctored = with_node(original, "_operator.sub", lambda node: node["inputs"].reverse())

    assert differs_in_pytorch(doctored, original)
    assert "as a, b" in refusal(doctored)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda node: node["inputs"].append(node["inputs"][0]), "one argument twice"),
        (lambda node: node["inputs"].pop(), "lacks the argument dims"),
        (lambda node: node.update(target="flip.default"), "no operator flip.default"),
        (lambda node: node.update(target="torch.ops.aten.flip_.default"), "no operator"),
        (lambda node: node.update(name="other"), "another name"),
    ],
)
def test_a_malformed_node_is_refused(refusal, original, edit, cause):
    assert cause in refusal(with_node(original, "flip", edit))


@pytest.mark.parametrize("kind", [None, 2])
def test_arguments_in_any_order_without_places_are_read_as_pytorch_does(read, original, kind):
    def shuffle(node):
        node["inputs"] = [each | {"kind": kind} for each in node["inputs"][::-1]]

    content = with_node(original, "clamp", shuffle)

    torch.testing.assert_close(logits(read(content).graph, X[:2]), in_pytorch(content))
