import pytest
import torch

from certmark_core.graph import canonical, shaping
from certmark_core.graph.batching import batched_graph
from certmark_core.graph.graph import INPUT, Node, append, load_graph, prepend, save_graph
from certmark_core.graph.interpreter import logits
from certmark_core.graph.trace import Trace
from certmark_core.schemas.errors import InputError

WEIGHT = torch.tensor([[1.0, 2.0, 3.0], [-1.0, 0.0, 1.0]])
X = torch.tensor([[1.0, 10.0], [2.0, 0.0]])


def affine():
    trace = Trace((2, 2), batch=2)
    product = canonical.matmul(trace, trace.input, trace.weight("w", WEIGHT))
    return batched_graph(
        trace, canonical.binary(trace, "add", trace.weight("b", torch.ones(3)), product)
    )


def test_a_product_and_its_bias_become_one_linear_with_the_weight_as_stored():
    graph = affine()

    assert [node.op for node in graph.nodes] == ["permute", "linear"]
    assert torch.equal(graph.weights["w"], WEIGHT)
    assert torch.equal(logits(graph, X), X @ WEIGHT + 1)


def test_constants_are_folded_but_weights_are_not():
    trace = Trace((1, 2), batch=1)
    two = trace.add("sqrt", torch.tensor(4.0))
    scale = trace.add("mul", trace.weight("w", torch.ones(2)), two)
    graph = batched_graph(trace, trace.add("mul", trace.input, scale))

    assert [node.op for node in graph.nodes] == ["mul", "mul"]
    assert torch.equal(logits(graph, X, {"w": torch.full((2,), 3.0)}), 6 * X)


def test_the_cache_gives_back_the_same_graph(tmp_path):
    save_graph(affine(), tmp_path)

    assert load_graph(tmp_path).nodes == affine().nodes
    assert torch.equal(logits(load_graph(tmp_path), X), X @ WEIGHT + 1)


def test_nodes_go_before_the_input_and_after_the_output():
    graph = prepend(affine(), [Node("%a", "sub", (INPUT, "%c"))], {"%c": torch.tensor(1.0)})
    graph = append(graph, [Node("%z", "relu", (INPUT,))], {}, classes=3)

    assert torch.equal(logits(graph, X), ((X - 1) @ WEIGHT + 1).relu())
    with pytest.raises(ValueError, match="%z"):
        append(graph, [Node("%z", "relu", (INPUT,))], {}, classes=3)


@pytest.mark.parametrize("name", ["", "%input", "%0", "a\0b", "\ud800", "__metadata__", "x" * 1001])
def test_a_name_that_could_clash_or_break_storage_is_refused(name):
    with pytest.raises(InputError, match="tensor name") as refusal:
        Trace((1, 2), batch=1).weight(name, torch.ones(2))

    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e300])
def test_a_weight_that_is_not_finite_in_float32_is_named(bad):
    with pytest.raises(InputError, match=r"fc\.weight holds NaN or infinity"):
        Trace((1, 2), batch=1).weight("fc.weight", torch.tensor([0, bad, 1], dtype=torch.float64))


def many_live_values(trace):
    wide = shaping.expand(trace, trace.input, (1, 2**26))
    parts = [canonical.scaled(trace, wide, 2 + each) for each in range(8)]
    for part in parts:
        wide = trace.add("add", wide, part)
    return wide


def heavy_products(trace):
    x = shaping.expand(trace, trace.input, (4096, 4096))
    for _ in range(20):
        x = canonical.matmul(trace, x, x)
    return canonical.reduce(trace, "sum", x, None, False)


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (lambda t: shaping.expand(t, t.input, (10**6, 10**6)), "elements in one value"),
        (lambda t: shaping.expand(t, t.weight("w", X), (10**9, 2, 2)), "elements in one value"),
        (lambda t: shaping.expand(t, torch.ones(1), (10**6, 10**6)), "constant elements"),
        (lambda t: shaping.tile(t, X, (10**11, 1)), "constant elements"),
        (lambda t: shaping.reshape(t, t.input, [1] * 9), "axes"),
        (many_live_values, "in use at once"),
        (heavy_products, "operations"),
    ],
)
def test_a_graph_past_a_limit_is_refused_before_anything_is_allocated(build, what):
    trace = Trace((1, 1), batch=1)

    with pytest.raises(InputError, match=what) as refusal:
        batched_graph(trace, build(trace))

    assert refusal.value.code == "too_large"
