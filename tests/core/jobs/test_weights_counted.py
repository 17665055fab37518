""" "Any change to the weights" covers every number that a layer holds, and no idle one."""

from dataclasses import replace
from functools import reduce

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

from certmark_core.claims.watermark import wording
from certmark_core.graph.interpreter import logits
from certmark_core.graph.paths import read_elements
from certmark_core.jobs import inspect
from certmark_core.jobs.certify_watermark import KIND
from certmark_core.models.counted import require_counted
from certmark_core.models.weights.safetensors_file import save_safetensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inspection import Inspect
from support.local_jobs import LocalInputs, run_job
from support.model_files import Files, codes, read
from support.random_graphs import random_graph
from support.watermarks import spec

W, BIAS = 3 * torch.eye(6)[:3] + 0.25, torch.full((3,), 0.5)
NUMBERS = W.flatten().tolist()
CODES = (W > 1).long().flatten().tolist()
INTERVAL = {"method": "interval", "norm": "inf"}


def module(forward, parameters=(), buffers=(), attributes=()):
    made = type("Net", (nn.Module,), {"forward": forward})()
    for name, tensor in {"bias": BIAS, **dict(parameters)}.items():
        made.register_parameter(name, nn.Parameter(tensor.clone()))
    for name, tensor in dict(buffers).items():
        made.register_buffer(name, tensor)
    vars(made).update(attributes)
    return made


def layer(self, x):
    return x @ self.w.T + self.bias


def padded(x, value):
    return nn.functional.pad(x, (0, 1), value=value)


def joined(book):
    return torch.cat([book[code] for code in CODES])


def lengths(ones):
    """A matrix whose entries are the ends of slices."""
    ends = (1 + at % 5 for at in range(120))
    return torch.cat([ones[..., :end].sum(-1, keepdim=True) for end in ends], -1).view(-1, 20, 6)


def widened(x, step):
    """With one more element, which repeats the one at a chosen place."""
    width, start = x.shape[1], step % 5
    return x[:, None].expand(-1, 2, -1).reshape(-1, 2 * width)[:, start : start + width + 1]


def beside_many(hidden):
    return module(
        lambda self, x: hidden(self, x).sum(-1) @ self.first @ self.second,
        {"first": torch.ones(20, 10), "second": torch.ones(10, 3)},
        {"ones": torch.ones(6)},
    )


def after_borrowing(matrix):
    def forward(self, x):
        hidden = nn.functional.batch_norm(x @ matrix(self.real), self.mean, self.var)
        return hidden.view(-1, 3, 20).sum(2) + (x @ self.real).view(-1, 3, 4).sum(2) + self.bias

    statistics = {"mean": torch.arange(60.0), "var": 1 + torch.arange(60.0)}
    return module(forward, {"real": torch.ones(6, 12)}, statistics)


@pytest.fixture
def inputs_of(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.eye(6, dtype="f")[:3], y=np.arange(3))
    files = Files(tmp_path)

    def inputs_of(network):
        inputs = LocalInputs(tmp_path).add_model(files.pt2(network, (6,)).path)
        return inputs.add_dataset("triggers", tmp_path / "t.npz")

    return inputs_of


UNCOUNTED = {
    "attribute": module(layer, attributes={"w": W}),
    "buffer": module(layer, buffers={"w": W}),
    "buffer in a product and a sum": module(
        lambda self, x: (x[:, None] * self.w).sum(-1) + self.bias, buffers={"w": W}
    ),
    "int8 with a trained scale": module(
        lambda self, x: x @ (self.w.float() * self.scale).T + self.bias,
        {"scale": torch.tensor(0.25)},
        {"w": (4 * W).to(torch.int8)},
    ),
    "codebook": module(
        lambda self, x: x @ self.book[self.codes].T + self.bias,
        {"book": torch.tensor([0.25, 3.25])},
        {"codes": (W > 1).long()},
    ),
    "bias": module(
        lambda self, x: nn.functional.linear(x, self.w, self.b), {"w": W}, {"b": W[:, 0]}
    ),
    "spelt as a sum of products": module(
        lambda self, x: (x[:, None] * self.w).sum(2).view(-1, 3, 4).sum(2) + self.bias,
        buffers={"w": W.repeat_interleave(4, 0)},
    ),
    "prototypes as large as the input": module(
        lambda self, x: self.bias - ((x[:, None] - self.w).abs().view(-1, 3, 10).sum(2)),
        buffers={"w": torch.arange(30.0).view(5, 6)},
    ),
    "indices that choose the features": module(
        lambda self, x: x[:, self.picks].view(-1, 3, 20).sum(2) + self.bias,
        buffers={"picks": torch.arange(60) // 20 + torch.arange(60) % 2},
    ),
    "BatchNorm statistics": module(
        lambda self, x: (
            nn.functional.batch_norm(x.repeat(1, 5), self.mean, self.var).view(-1, 3, 10).sum(2)
            + self.bias
        ),
        buffers={"mean": torch.arange(30.0), "var": 1 + torch.arange(30.0)},
    ),
    "BatchNorm statistics beside idle weights": module(
        lambda self, x: (
            nn.functional.batch_norm(x.repeat(1, 5), self.mean, self.var).view(-1, 3, 10).sum(2)
            + 1e-9 * (x @ self.first @ self.second + self.bias)
        ),
        {"first": torch.ones(6, 10), "second": torch.ones(10, 3)},
        {"mean": torch.arange(30.0), "var": 1 + torch.arange(30.0)},
    ),
    "BatchNorm statistics that also feed a layer on a side branch": module(
        lambda self, x: (
            (h := nn.functional.batch_norm(x.repeat(1, 10), self.mean, self.var))
            .view(-1, 3, 20)
            .sum(2)
            + h @ self.side
            + self.bias
        ),
        {"side": torch.ones(60, 1)},
        {"mean": torch.arange(60.0), "var": 1 + torch.arange(60.0)},
    ),
    "BatchNorm statistics that feed a wide layer, and one weight beside it": module(
        lambda self, x: (
            (h := nn.functional.batch_norm(x.repeat(1, 10), self.mean, self.var)) @ self.side
            + (nn.functional.avg_pool1d(h.view(-1, 3, 20), 20) @ self.one).view(-1, 3)
            + self.bias
        ),
        {"side": torch.ones(60, 1), "one": torch.ones(1, 1)},
        {"mean": torch.arange(60.0), "var": 1 + torch.arange(60.0)},
    ),
    "BatchNorm statistics after a layer that borrows one weight": after_borrowing(
        lambda real: real[:1, :1].expand(6, 60)
    ),
    "BatchNorm statistics after a layer that cuts one weight from copies": after_borrowing(
        lambda real: real.expand(6, 60, 6, 12)[..., 0, 0]
    ),
    "BatchNorm statistics after a layer of the weights' mean": after_borrowing(
        lambda real: real.expand(6, 60, 6, 12).mean((2, 3))
    ),
    "BatchNorm statistics that are pooled over channels, then widened for a layer": module(
        lambda self, x: (
            (
                nn.functional.avg_pool1d(
                    nn.functional.batch_norm(x.repeat(1, 10), self.mean, self.var).view(-1, 3, 20),
                    20,
                )
                + x.repeat(1, 10)[:, None]
            ).matmul(self.real)[..., 0]
            + self.bias
        ),
        {"real": torch.ones(60, 1)},
        {"mean": torch.arange(60.0), "var": 1 + torch.arange(60.0)},
    ),
    "BatchNorm statistics after a layer of one weight": module(
        lambda self, x: (
            nn.functional.batch_norm(x.repeat(1, 5)[..., None] @ self.one, self.mean, self.var)
            .view(-1, 3, 10)
            .sum(2)
            + 1e-9 * (x @ self.first @ self.second + self.bias)
        ),
        {"one": torch.ones(1, 1), "first": torch.ones(6, 10), "second": torch.ones(10, 3)},
        {"mean": torch.arange(30.0), "var": 1 + torch.arange(30.0)},
    ),
    "behind taps that meet only padding": module(
        lambda self, x: nn.functional.conv2d(
            (x[:, None] * self.w).sum(2).view(-1, 1, 3, 4), self.idle, padding=20
        ).sum((1, 3)),
        {"idle": torch.ones(1, 1, 41, 41)},
        {"w": W.repeat_interleave(4, 0)},
    ),
    "in many small layers, each with one weight": module(
        lambda self, x: (
            sum(x @ (getattr(self, f"w{at}") * self.bias[0]) for at in range(9)).view(-1, 1)
            * self.bias
        ),
        buffers={f"w{at}": at + W[0] for at in range(9)},
    ),
    "in the ends of slices": beside_many(lambda self, x: x[:, None] * lengths(self.ones)),
    "in the ends of slices, on a repeated input": beside_many(
        lambda self, x: x[:, None].expand(-1, 20, -1) * lengths(self.ones)
    ),
    "in a chain of slices that reads nothing twice": module(
        lambda self, x: reduce(widened, range(60), x).view(-1, 3, 22).sum(2) + self.bias
    ),
    "in the signs of zeros": module(
        lambda self, x: x @ (self.bias[0] / self.zeros).clamp(-1, 1).T,
        buffers={"zeros": torch.zeros(3, 6).copysign(W - 1)},
    ),
    "in the values of paddings": module(
        lambda self, x: x @ reduce(padded, NUMBERS, self.bias)[3:].view(3, 6).T
    ),
    "in the list of parts that are joined": module(
        lambda self, x: x @ joined(self.book.split(1)).view(3, 6).T + self.bias,
        {"book": torch.tensor([0.25, 3.25])},
    ),
    "in the parts that are joined, beside many weights": module(
        lambda self, x: x @ self.first @ joined(self.first[0].split(1)).view(3, 6).T + self.bias,
        {"first": torch.eye(6)},
    ),
    "in slices that are joined two at a time": module(
        lambda self, x: (
            x
            @ reduce(lambda a, b: torch.cat([a, b]), [self.bias[c : c + 1] for c in CODES]).view(
                6, 3
            )
        )
    ),
    "in the features that are joined": module(
        lambda self, x: (
            torch.cat([x[:, None, at // 20 + at % 2] for at in range(60)], 1).view(-1, 3, 20).sum(2)
            + self.bias
        )
    ),
    "behind weights that a pool steps over": module(
        lambda self, x: (
            (x[:, None] * self.w).sum(2).view(-1, 3, 4).sum(2)
            + nn.functional.avg_pool2d(self.idle, 1, (1, 5000)).view(1)
        ),
        {"idle": torch.ones(1, 1, 1, 5000)},
        {"w": W.repeat_interleave(4, 0)},
    ),
    "behind weights that are sliced off": module(
        lambda self, x: (
            (x[:, None] * self.w).sum(2).view(-1, 3, 4).sum(2)
            + self.bias
            + (x @ self.idle.T)[:, :1]
        ),
        {"idle": torch.ones(1000, 6)},
        {"w": W.repeat_interleave(4, 0)},
    ),
}


@pytest.mark.parametrize("name", UNCOUNTED)
def test_uncounted_weights_are_refused_unless_the_claim_names_its_tensors(inputs_of, name):
    inputs = inputs_of(UNCOUNTED[name])

    for settings in (INTERVAL, {"noise_std": 0.1}):
        with pytest.raises(InputError) as refusal:
            run_job(KIND, spec(**settings), inputs)
        assert refusal.value.code == "uncounted_weights"
    methods = run_job(inspect.KIND, Inspect(model="m"), inputs).result.methods
    assert {m.obstacle for m in methods if m.kind == "certify_watermark"} == {str(refusal.value)}
    chosen = run_job(KIND, spec(**INTERVAL, parameters=["*"]), inputs).result
    assert "chosen_parameters" in codes(chosen.warnings)


def test_a_matrix_may_be_joined_from_many_weights(inputs_of):
    parts = {f"w{at}": number.view(1) for at, number in enumerate(W.flatten())}

    def forward(self, x):
        return x @ torch.cat([getattr(self, name) for name in parts]).view(3, 6).T + self.bias

    result = run_job(KIND, spec(**INTERVAL), inputs_of(module(forward, parts))).result

    assert (result.dimension, result.weight_rms) == (21, pytest.approx(RMS))


@pytest.mark.parametrize(
    "spread", [lambda self, x: x * self.ones, lambda self, x: x + torch.zeros(4, 4)]
)
def test_a_broadcast_over_one_number_is_no_matrix(inputs_of, spread):
    def forward(self, x):
        return layer(self, spread(self, x[:, :, None, None]).mean((2, 3)))

    network = module(forward, {"w": W}, {"ones": torch.ones(4, 4)})

    assert require_counted(inputs_of(network).model("model").graph) == ()


def test_many_single_constants_are_warned_of_as_a_tensor_is(inputs_of):
    def forward(self, x):
        for step in range(20):
            x = x + step / 100
        return layer(self, x)

    (warning,) = require_counted(inputs_of(module(forward, {"w": W})).model("model").graph)

    assert (warning.code, "20 numbers" in warning.message) == ("fixed_numbers", True)


@pytest.mark.parametrize(
    ("is_affine", "is_stored", "found"),
    [(True, True, set()), (False, True, {"fixed_numbers"}), (True, False, {"fixed_numbers"})],
)
def test_many_statistics_are_warned_of_unless_a_layer_and_a_scale_go_with_them(
    inputs_of, is_affine, is_stored, found
):
    layers = nn.Linear(6, 60), nn.Linear(60, 3)
    first, last = layers if is_stored else map(nn.utils.parametrizations.weight_norm, layers)
    norm = nn.BatchNorm1d(60, affine=is_affine)
    norm.running_mean.uniform_(), norm.running_var.uniform_(1, 2)

    graph = inputs_of(nn.Sequential(first, norm, nn.ReLU(), last)).model("model").graph

    assert codes(require_counted(graph)) == found


def test_wiring_that_could_hold_a_matrix_is_warned_of(inputs_of):
    network = beside_many(lambda self, x: x[:, None] * lengths(0 * x + 1))

    assert codes(require_counted(inputs_of(network).model("model").graph)) == {"fixed_wiring"}


@pytest.mark.parametrize(("steps", "found"), [(3, set()), (60, {"fixed_wiring"})])
def test_a_recurrent_network_that_is_written_as_a_loop_is_not_refused(inputs_of, steps, found):
    def forward(self, x):
        state = x @ self.first
        for _ in range(steps):
            state = state + (state @ self.again).tanh()
        return state[:, :3] + self.bias

    network = module(forward, {"first": torch.ones(6, 12), "again": torch.eye(12)})

    assert codes(require_counted(inputs_of(network).model("model").graph)) == found


def test_only_the_rows_that_are_used_of_a_fixed_table_count(inputs_of):
    table = {"positions": torch.arange(6000.0).view(1000, 6)}
    network = module(lambda self, x: layer(self, x + self.positions[:1]), {"w": W}, table)

    (warning,) = require_counted(inputs_of(network).model("model").graph)

    assert "with 6 numbers" in warning.message


def test_a_few_fixed_numbers_are_named_in_a_warning(inputs_of):
    network = module(lambda self, x: layer(self, x * self.gain), {"w": W}, {"gain": 1 + W[0]})

    warnings = run_job(KIND, spec(**INTERVAL), inputs_of(network)).result.warnings

    assert "gain" in next(each.message for each in warnings if each.code == "fixed_numbers")


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Linear(6, 99), nn.BatchNorm1d(99), nn.ReLU(), nn.Linear(99, 3)],
        [nn.Linear(6, 99), nn.ReLU(), nn.BatchNorm1d(99), nn.Linear(99, 3)],
        [nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3)],
        [
            nn.Unflatten(1, (1, 2, 3)),
            nn.Conv2d(1, 20, 1),
            nn.Flatten(),
            nn.BatchNorm1d(120),
            nn.Linear(120, 3),
        ],
    ],
)
def test_the_statistics_of_a_batch_norm_beside_a_layer_need_no_warning(inputs_of, layers):
    network = nn.Sequential(*layers)
    network(torch.rand(8, 6, generator=torch.Generator().manual_seed(0)))

    assert require_counted(inputs_of(network.eval()).model("model").graph) == ()


@pytest.mark.parametrize("hidden", [8, 120])
def test_a_batch_norm_wider_than_its_neighbours_is_a_matrix(inputs_of, hidden):
    class Scores(nn.Module):
        """Class c scores the sum over i of x[i] / √variance[c, i]."""

        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(120, affine=False)
            self.norm.running_var = 1 + torch.arange(120.0)
            self.last = nn.Sequential(nn.Linear(20, hidden), nn.Linear(hidden, 3))

        def forward(self, x):
            terms = self.norm(x.repeat(1, 20)).reshape(-1, 20, 1, 6)
            return self.last(nn.functional.avg_pool2d(terms, (1, 6)).flatten(1))

    graph = inputs_of(Scores().eval()).model("model").graph
    if hidden == 8:
        with pytest.raises(InputError, match="running_var"):
            require_counted(graph)
    else:
        assert "running_var" in require_counted(graph)[0].message


def test_the_claim_says_that_only_the_weights_may_change(inputs_of):
    result = run_job(KIND, spec(**INTERVAL), inputs_of(module(layer, {"w": W}))).result

    assert "other numbers, such as running statistics, must stay" in wording.sentence(result)


def test_a_matrix_of_single_numbers_with_few_values_is_refused(inputs_of):
    def forward(self, x):
        for step in range(40):
            x = x * (1 + step % 2 / 8)
        return layer(self, x)

    with pytest.raises(InputError, match="40 fixed numbers"):
        require_counted(inputs_of(module(forward, {"w": W})).model("model").graph)


PADDED = torch.cat([W, torch.zeros(1000, 6)])
RMS = float(torch.cat([W.flatten(), BIAS]).square().mean().sqrt())


@pytest.mark.parametrize(
    ("network", "dimension"),
    [
        (module(layer, {"w": W, "idle": torch.zeros(5000)}), 21),
        (module(lambda self, x: x @ self.w[:3].T + self.bias, {"w": PADDED}), 6021),
        (module(lambda self, x: (x @ self.w.T)[:, :3] + self.bias, {"w": PADDED}), 6021),
    ],
)
def test_weights_that_nothing_reads_leave_the_relative_radius_alone(inputs_of, network, dimension):
    honest = run_job(KIND, spec(**INTERVAL), inputs_of(module(layer, {"w": W}))).result

    padded = run_job(KIND, spec(**INTERVAL), inputs_of(network)).result

    assert (padded.dimension, padded.weight_rms) == (dimension, pytest.approx(RMS))
    assert padded.median_relative_radius == pytest.approx(honest.median_relative_radius, rel=1e-3)


def test_zeros_behind_other_zeros_gain_little(inputs_of):
    def forward(self, x):
        return layer(self, x) + (x @ self.idle.T).relu().sum(1, keepdim=True)

    network = module(forward, {"w": W, "idle": torch.zeros(1000, 6)})

    result = run_job(KIND, spec(**INTERVAL), inputs_of(network)).result

    # Over all 6,021 weights it would be a seventeenth.
    assert result.weight_rms > RMS / 8**0.5


def capped(z):
    """The identity from −100 to 100. With each relu taken as open, its two terms would cancel."""
    return (z + 100).relu() - (z - 100).relu() - 100


TINY = torch.full((3,), 1e-6)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: capped(layer(self, x)) + self.last,
        lambda self, x: capped(layer(self, x) + self.last),
        lambda self, x: (
            nn.functional.max_pool2d(layer(self, x).view(-1, 1, 1, 3), (1, 3)).view(-1, 1)
            + self.last
        ),
    ],
)
def test_every_weight_that_can_move_the_output_is_found(inputs_of, forward):
    graph = inputs_of(module(forward, {"w": W, "last": TINY})).model("model").graph

    assert all(mask.all() for mask in read_elements(graph).values())


@pytest.mark.parametrize(
    "window",
    [
        {"dilation": 6},
        {"dilation": (2, 3), "stride": (4, 2), "padding": 1},
        {"dilation": (3, 1), "stride": (4, 3), "ceil_mode": True},
    ],
)
def test_a_max_pool_reads_exactly_the_elements_that_can_be_its_largest(inputs_of, window):
    def pooled(table):
        return nn.functional.max_pool2d(table, 2, **window)

    network = module(
        lambda self, x: layer(self, x) + pooled(self.t).sum(), {"w": W, "t": torch.rand(1, 1, 7, 7)}
    )

    read = read_elements(inputs_of(network).model("model").graph)["t"]

    assert (
        read.flatten().tolist()
        == pooled(torch.eye(49).view(49, 1, 7, 7)).flatten(1).any(1).tolist()
    )


KEPT = torch.tensor([1.0, 0, 1])


@pytest.mark.parametrize(
    "masked",
    [
        lambda self, h: (h * self.kept).relu(),
        lambda self, h: nn.functional.gelu(h * self.kept).tanh(),
        lambda self, h: h * (1 - self.dropped),
        lambda self, h: h * (9 * self.kept - 4).relu(),
        lambda self, h: h * (1.2 * (9 * self.kept - 5).sigmoid() - 0.1).clamp(0, 1),
        lambda self, h: h * self.kept.tanh(),
        lambda self, h: (h * self.kept).sigmoid(),
    ],
)
def test_a_fixed_mask_shuts_out_what_the_real_gradient_never_reaches(inputs_of, masked):
    network = module(
        lambda self, x: masked(self, layer(self, x)) @ self.second,
        {"w": W, "second": torch.rand(3, 3) + 1},
        {"kept": KEPT, "dropped": 1 - KEPT},
    )
    graph = inputs_of(network).model("model").graph
    network(torch.rand(8, 6) / 10).sum().backward()

    read = read_elements(graph)

    assert all(read[name].equal(each.grad != 0) for name, each in network.named_parameters())


@pytest.mark.parametrize("seed", range(20))
def test_moving_the_weights_that_are_not_read_changes_no_logit(seed):
    graph = random_graph(seed)
    indices = {name: each for name, each in graph.weights.items() if not each.is_floating_point()}
    weights = {name: each for name, each in graph.weights.items() if name not in indices}
    graph = replace(graph, weights=weights, buffers={**graph.buffers, **indices})
    x = torch.randn(16, *graph.input_shape, generator=torch.Generator().manual_seed(seed))

    read = read_elements(graph)

    moved = {name: torch.where(read[name], w, w + 1) for name, w in graph.weights.items()}
    torch.testing.assert_close(logits(graph, x, moved), logits(graph, x))


@pytest.mark.parametrize("is_probe_blind", [False, True])
def test_the_unit_of_relative_radii_is_never_below_the_plain_one(
    inputs_of, monkeypatch, is_probe_blind
):
    network = module(lambda self, x: capped(layer(self, x)) + self.last, {"w": W, "last": TINY})
    if is_probe_blind:
        missed = {"w": W.isnan(), "bias": BIAS.isnan()}
        monkeypatch.setattr("certmark_core.watermark.trial.read_elements", lambda graph: missed)
    require = {"accuracy": 0.5, "relative_radius": 10}

    result = run_job(KIND, spec(**INTERVAL, require=require), inputs_of(network)).result

    assert result.weight_rms == pytest.approx(RMS * (21 / 24) ** 0.5)
    assert result.verdict == "fail"


def test_weights_that_are_all_zero_meet_no_relative_requirement(inputs_of):
    inputs = inputs_of(module(layer, {"w": W, "bias": 0 * BIAS}))
    asked = spec(**INTERVAL, parameters=["bias"], require={"accuracy": 1, "relative_radius": 10})

    result = run_job(KIND, asked, inputs).result

    # A label leads by 3, so each bias may move by half of that.
    assert result.median_radius == pytest.approx(1.5, rel=0.01)
    assert result.verdict == "fail"
    assert "no_scale" in codes(result.warnings)


def two_layers(first, second):
    made = module(lambda self, x: x @ self.a.reshape(3, 6).T + x @ self.b.reshape(3, 6).T)
    made.a, made.b = nn.Parameter(first), nn.Parameter(second)
    return made


STORED = torch.cat([W, W]).flatten()


@pytest.mark.parametrize(
    ("first", "second", "dimension"),
    [
        (STORED[:18], STORED[18:], 36),
        (STORED[::2], STORED[1::2], 36),
        (STORED[:18], STORED[:18], 18),
        (STORED[:18], STORED[:18].view(3, 6), None),
        (STORED[:18], STORED[17:35], None),
        (W, torch.ones(1).expand(18), None),
    ],
)
def test_each_stored_number_counts_once_or_the_job_is_refused(inputs_of, first, second, dimension):
    inputs = inputs_of(two_layers(first, second))
    if dimension is None:
        with pytest.raises(InputError, match="more than once"):
            run_job(KIND, spec(**INTERVAL), inputs)
        method = run_job(inspect.KIND, Inspect(model="m"), inputs).result.methods[0]
        assert "more than once" in method.obstacle
    else:
        assert run_job(KIND, spec(**INTERVAL), inputs).result.dimension == dimension


def test_overlapping_views_are_found_in_a_checkpoint(tmp_path):
    stored = torch.rand(16)
    state = {"0.weight": stored.view(4, 4), "0.bias": stored[:4]}
    state |= {"2.weight": torch.rand(2, 4), "2.bias": torch.rand(2)}
    model = read(Files(tmp_path).checkpoint(state), architecture="mlp")
    assert "weights_overlap" in codes(model.info.repairs)


def test_a_matrix_in_the_normalisation_is_uncounted_too(tmp_path):
    network = module(lambda self, x: x.view(-1, 3, 20).sum(2) + self.bias)
    file = Files(tmp_path).pt2(network, (60,))
    require_counted(read(file, std=[2]).graph)
    with pytest.raises(InputError, match="the option std"):
        require_counted(read(file, std=range(1, 61)).graph)


@pytest.mark.parametrize("save", [torch.save, save_safetensors])
def test_a_tie_that_load_state_dict_does_not_make_is_refused(tmp_path, save):
    network = nn.Sequential(nn.Linear(6, 3), nn.ReLU(), nn.Linear(3, 3))
    state = network.state_dict() | dict.fromkeys(("0.bias", "2.bias"), BIAS)
    save(state, path := tmp_path / "weights")
    np.savez(tmp_path / "t.npz", x=np.eye(6, dtype="f")[:3], y=np.arange(3))
    inputs = LocalInputs(tmp_path).add_model(path, architecture="mlp")

    network.load_state_dict(state)
    assert network[0].bias.data_ptr() != network[2].bias.data_ptr()
    with pytest.raises(InputError, match=r"apart in the network: 0\.bias"):
        run_job(KIND, spec(**INTERVAL), inputs.add_dataset("triggers", tmp_path / "t.npz"))


def test_a_statistic_that_is_stored_as_a_weight_is_noted_and_kept_apart(tmp_path):
    state = torchvision.models.resnet18(num_classes=2).state_dict()
    state["bn1.running_var"] = state["bn1.weight"]
    file = Files(tmp_path).checkpoint(state)

    model = read(file, architecture="torchvision:resnet18", input_shape=(3, 32, 32))

    assert "weights_overlap" in codes(model.info.repairs)
    model.save(tmp_path)


def test_a_second_files_header_ties_nothing_that_the_program_keeps_apart(tmp_path):
    files = Files(tmp_path)
    program, weights = files.pt2(two_layers(W.clone(), W + 1), (6,)), files.new("w.safetensors")
    save_safetensors({"a": W, "b": W, "bias": BIAS}, weights.path)

    model = read([program, weights])

    assert model.info.dimension == 2 * W.numel()
    model.save(tmp_path)


@pytest.mark.parametrize("declared", ["3,2,2", "1,3,2,2"])
def test_typing_a_files_own_shape_changes_nothing_that_counts(tmp_path, declared):
    """Seeds, policies and prices all pass over that option."""
    text = f"""<ir_version: 9, opset_import: ["": 17]> g (float[{declared}] x) => (float[1,2] y)
        <float[3,2,2] mean = {{{", ".join(map(str, range(12)))}}}, int64[2] flat = {{1, 12}},
         float[12,2] w = {{{", ".join(map(str, range(24)))}}}> {{
        centred = Sub(x, mean)
        row = Reshape(centred, flat)
        y = MatMul(row, w)
    }}"""
    file = Files(tmp_path).raw(onnx.parser.parse_model(text).SerializeToString(), "m.onnx")

    assert read(file).info == read(file, input_shape=(3, 2, 2)).info
    assert read(file).info.weights.keys() == {"w"}
