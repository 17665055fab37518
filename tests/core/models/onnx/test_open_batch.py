"""An open batch's size may make shapes, and nothing else."""

import random

import numpy as np
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.schemas.errors import InputError
from support.model_files import codes, read, refusal

X = torch.rand(7, 4, generator=torch.Generator().manual_seed(0))
START = "n = Shape <end = 1> (x) z = MatMul(x, w) "
SCALED = " f = Cast <to = 1> (k) y = Mul(z, f)"
NUMBERS = {"zero": [0], "one": [1], "five": [5], "rest": [-1], "end": [2**63 - 1], "w": (4, 4)}
NUMBERS |= {"half": np.float32([0.5]), "table": (5, 4), "cube": [-1, 2, 2], "rows": [-1, 4]}
NUMBERS |= {"two": [2], "pairs": [2, -1], "columns": [4, -1], "sixes": [-1, 2, 6], "turned": [1, 0]}
NUMBERS |= {
    "twelve": [12, -1],
    "wide": (4, 12),
    "long": (4, 16),
    "pair": (1, 2, 1),
    "square": (2, 2),
}
NUMBERS |= {"slab": [-1, 2, 4, 2], "back": [-2], "eights": [-1, 8], "odd": (35,), "row": [1, 4]}

DEPENDENT = {
    "the size itself": "k = Identity(n)" + SCALED,
    "a threshold": "k = Less(n, five)" + SCALED,
    "one size": "e = Equal(n, five) k = Not(e)" + SCALED,
    "a quotient": "q = Div(n, five) k = Sub(one, q)" + SCALED,
    "a narrow type": "b = Cast <to = 3> (n) c = Cast <to = 7> (b) k = Div(c, n)" + SCALED,
    "a sum of ones": "o = Expand(half, n) k = ReduceSum(o)" + SCALED,
    "a sum of repeated weights": "s = Concat <axis = 0> (n, one, one) e = Expand(w, s) "
    "t = ReduceSum <keepdims = 0> (e, zero) y = MatMul(x, t)",
    "the first few rows": "y = Slice(z, zero, five, zero)",
    "a count of axes": "q = Squeeze(z) s = Shape(q) k = Shape(s)" + SCALED,
    "axes that a squeeze renumbers": "c = Reshape(z, cube) q = Squeeze(c) "
    "p = Softmax <axis = 1> (q) y = Reshape(p, rows)",
    "a fixed axis of two": "r = Reshape(z, pairs) t = Transpose(r) s = Reshape(t, columns) "
    "y = Transpose(s)",
    "a fixed axis that holds two or three": "m = MatMul(z, wide) t = Transpose(m) "
    "r = Reshape(t, sixes) p = Softmax <axis = 1> (r) u = Reshape(p, twelve) y = Transpose(u)",
    "weights that are repeated along a last axis": "s = Concat <axis = 0> (two, two, n) "
    "e = Expand(pair, s) v = Reshape(e, rows) y = Mul(z, v)",
    "weights whose axes a squeeze renumbers": "s = Concat <axis = 0> (n, two, two) "
    "e = Expand(square, s) q = Squeeze(e) f = Gather <axis = 1> (q, turned) v = Reshape(f, rows) "
    "y = Mul(z, v)",
    "slices that a squeeze renumbers": "m = MatMul(x, long) c = Reshape(m, slab) q = Squeeze(c) "
    "a = Slice(q, zero, two, one) b = Slice(a, back, end, two) y = Reshape(b, eights)",
    "a divisor of the weights": "s = Concat <axis = 0> (n, rest) v = Reshape(odd, s) "
    "g = Slice(v, zero, one, one) y = Mul(z, g)",
    "one other size": "a = Add(z, table) y = ReduceSum(a, zero)",
}
INDEPENDENT = {
    "a shape": "s = Concat <axis = 0> (n, rest) y = Reshape(z, s)",
    "a multiple": "m = Mul(n, five) d = Div(m, five) c = Cast <to = 6> (d) b = Cast <to = 7> (c) "
    "s = Concat <axis = 0> (b, rest) y = Reshape(z, s)",
    "an exporter's expand": "s = Concat <axis = 0> (n, rest) e = Equal(s, rest) "
    "t = Where(e, one, s) o = Expand(half, t) y = Concat <axis = 1> (z, o)",
    "every row": "y = Slice(z, zero, end, zero)",
    "a squeeze of every axis": "q = Squeeze(z) y = MatMul(q, w)",
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_file_that_computes_with_its_batchs_size_is_refused(upload, runtime, name):
    main, _ = upload(START + DEPENDENT[name], **NUMBERS)
    size = 5 if name in ("one size", "one other size", "a divisor of the weights") else 300
    x = X[torch.arange(size) % 7]
    alone = np.concatenate([runtime(main.path, row[None]).reshape(1, -1) for row in x])
    together = runtime(main.path, x)

    assert together.size != alone.size or not np.allclose(together.reshape(alone.shape), alone)
    refusal(main, "batch_dependent")


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_size_that_only_makes_shapes_is_read(upload, runtime, name):
    main, _ = upload(START + INDEPENDENT[name], **NUMBERS)

    np.testing.assert_allclose(logits(read(main).graph, X), runtime(main.path, X), rtol=1e-5)


def test_one_other_size_counts_however_large(upload):
    main, _ = upload(START + DEPENDENT["one other size"], **NUMBERS | {"table": (65537, 1)})

    assert "some batch sizes" in refusal(main, "batch_dependent")


def test_a_file_that_runs_at_size_one_alone_says_so(upload):
    main, _ = upload(START + "r = Reshape(z, row) y = MatMul(r, w)", **NUMBERS)

    assert codes((model := read(main)).info.warnings) == {"one_input_at_a_time"}
    assert SecondOpinion(model, [main], X).basis.departures == ()


def test_it_is_refused_if_its_runtime_drops_the_node_that_fails(upload, runtime):
    body = "r = Reshape(z, row) s = Shape <start = 1> (r) c = Concat <axis = 0> (rest, s) "
    main, _ = upload(
        START + body + "v = Reshape(z, c) m = ReduceSum(v, zero) y = Add(m, v)", **NUMBERS
    )
    assert not np.allclose(runtime(main.path, X[:2])[0], runtime(main.path, X[:1])[0])

    with pytest.raises(InputError, match="it runs at size two"):
        SecondOpinion(read(main), [main], X)


def test_rows_that_differ_in_the_sign_of_a_zero_are_not_copies(upload, runtime):
    body = "z = MatMul(x, w) d = Div(z, zeros) y = Tanh(d)"
    main, _ = upload(body, "float[2,4]", w=(4, 3), zeros=np.float32([[0.0], [-0.0]]))
    first, second = runtime(main.path, X[[0, 0]])
    assert (first == -second).all()

    refusal(main, "batch_dependent")


def shuffles(rng, source):
    """Random moves of `source`, which has twelve numbers for each input, to `moved`."""
    body, numbers = f"v0 = Identity({source}) ", {}
    for at in range(count := rng.randint(1, 3)):
        shape = [*rng.choice([[2], [3], [6], [12], [2, 3], [2, 2], [3, 4], [1, 6], [1, 1]]), -1]
        rng.shuffle(shape)
        numbers[f"s{at}"], order = shape, rng.sample(range(len(shape)), len(shape))
        body += f"r{at} = Reshape(v{at}, s{at}) t{at} = Transpose <perm = {order}> (r{at}) "
        last = rng.choice(["Identity(%)", "Squeeze(%)", "Softmax <axis = 0> (%)", "Softmax(%)"])
        body += f"v{at + 1} = {last.replace('%', f't{at}')} "
    return f"{body} moved = Reshape(v{count}, dozen) ", numbers


def test_random_moves_are_refused_or_hold_at_every_size(upload, runtime):
    start = "n = Shape <end = 1> (x) z = MatMul(x, w) s = Concat <axis = 0> (n, one) "
    start += "e = Expand(row, s) "
    tensors = {"w": (4, 12), "row": (1, 12), "one": [1], "dozen": [-1, 12]}
    rng, accepted = random.Random(0), 0
    for _ in range(600):
        body, numbers = shuffles(rng, rng.choice("zze"))
        main, _ = upload(start + body + "y = Mul(z, moved)", **tensors, **numbers)
        try:
            graph = read(main).graph
        except InputError:
            continue
        accepted += 1
        for size in (1, 2, 3, 4, 7):
            ours, theirs = logits(graph, X[:size]), runtime(main.path, X[:size])
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, err_msg=body)
    assert accepted > 30


def test_an_output_with_its_batch_last_is_refused(upload):
    main, _ = upload("z = MatMul(x, w) y = Transpose(z)", w=(4, 3))

    assert "first axis" in refusal(main, "not_a_classifier")


class Sized(torch.nn.Linear):
    def forward(self, x):
        return self.then(super().forward(x), x.shape[0])


@pytest.mark.parametrize(
    ("then", "is_read"),
    [
        (lambda z, n: z * (3 - 2 * n), False),
        (lambda z, n: z / n, False),
        (lambda z, n: z.view(-1, 2, 2).squeeze().prelu(X[0, :2]).reshape(-1, 4), False),
        (
            lambda z, n: (
                z[:, :2].squeeze().unsqueeze(1).expand_as(z.view(-1, 2, 2).squeeze()).reshape(-1, 4)
            ),
            False,
        ),
        (lambda z, n: (z.view(-1, 4, 1).squeeze() * X[0]).softmax(-1).tanh().view(-1, 4), True),
        (lambda z, n: z.roll(6, 0), False),
        (lambda z, n: z.roll(4, 1), True),
        (lambda z, n: z * torch.ones(n).sum(), False),
        (lambda z, n: z.view(2 * n, 2).tanh().view(n, -1) + torch.ones(n, 1), True),
    ],
)
def test_a_pt2_keeps_the_same_rule(files, then, is_read):
    module, file = Sized(4, 4), files.new("model.pt2")
    module.then = then
    program = torch.export.export(module, (X,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    with file.path.open("wb") as stream:
        torch.export.save(program, stream)

    if is_read:
        torch.testing.assert_close(logits(read(file).graph, X), module(X))
    else:
        refusal(file, "batch_dependent")
