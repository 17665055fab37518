"""A misread call of a `.pt2` is refused, even where no input of a job would show it."""

import pytest
import torch
from torch import nn

from certmark_core.claims.departures import departures_of
from certmark_core.graph.interpreter import logits
from certmark_core.models.aten import aten_resampling
from certmark_core.models.aten.lowering import LOWERINGS
from support.model_files import Files, assert_computes, codes, read, refusal


class Shut(nn.Module):
    """On inputs from 0 to 1, `hidden` gets only zeros, and its result is then shut out too."""

    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.head = hidden, nn.Linear(3, 2)
        self.w, self.g = nn.Parameter(torch.eye(3) + 1), nn.Parameter(torch.tensor([1.0, 2, 3]))

    def forward(self, x):
        return self.head(x + (self.hidden(self, (x - 5).relu()) - 100).relu())


def test_a_wrong_lowering_is_found_behind_shut_relus(tmp_path, monkeypatch):
    file = Files(tmp_path).pt2(network := Shut(lambda self, h: h.tanh()), (3,))
    assert_computes(read(file).graph, network)

    monkeypatch.setitem(LOWERINGS, "tanh.default", LOWERINGS["erf.default"])

    assert "tanh" in refusal(file, "unsupported_operator")


def test_a_weight_norm_whose_scales_would_be_broadcast_otherwise_is_refused(tmp_path):
    network = Shut(lambda self, h: h @ torch._weight_norm(self.w, self.g, 0))

    assert "gains of another" in refusal(Files(tmp_path).pt2(network, (3,)), "unsupported_operator")


def test_a_buffer_that_hides_a_wrong_lowering_is_drawn_anew(tmp_path, monkeypatch):
    network = Shut(lambda self, h: h + self.zeros.tanh())
    network.register_buffer("zeros", torch.zeros(3))
    monkeypatch.setitem(LOWERINGS, "tanh.default", LOWERINGS["erf.default"])

    assert "tanh" in refusal(Files(tmp_path).pt2(network, (3,)), "unsupported_operator")


@pytest.mark.parametrize(
    "matrix",
    [
        lambda w: nn.functional.batch_norm(w, None, None, training=True, eps=0.75e-45),
        lambda w: nn.functional.layer_norm(w, (3,), eps=1e50),
        lambda w: nn.functional.group_norm(w, 1, eps=-0.1),
        lambda w: torch.add(w, 0.75e-45, alpha=2**30),
        lambda w: w**1e-50,
        lambda w: w**16777217,
    ],
)
def test_a_number_that_float32_would_change_by_much_is_refused(tmp_path, matrix):
    file = Files(tmp_path).pt2(Shut(lambda self, h: h @ matrix(self.w)), (3,))

    assert "float32" in refusal(file, "unsupported_operator")


def test_a_lone_index_keeps_its_axis(tmp_path):
    def hidden(self, h):
        return 200 + (h[:, None] + self.w * self.g.expand(3, 3).T.index_select(1, index)).sum(1)

    index = torch.tensor(1)
    network = Shut(hidden)

    assert_computes(read(Files(tmp_path).pt2(network, (3,))).graph, network)


def test_a_constant_is_exactly_what_pytorch_works_out(tmp_path):
    class Magnified(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(41, 2)

        def forward(self, x):
            steps = (torch.arange(41) - 20).float() * 0.125
            gap = torch.nn.functional.hardsigmoid(steps) - (steps * (1 / 6) + 0.5)
            return self.layer(x + gap * 2**24)

    assert_computes(read(Files(tmp_path).pt2(network := Magnified(), (41,))).graph, network)


def test_an_exponent_that_is_nearly_whole_gives_no_number_where_pytorch_gives_none(tmp_path):
    class Nearly(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x[:, ::2] ** (2 + 1e-9))

    graph, x = read(Files(tmp_path).pt2(network := Nearly(2, 2), (4,))).graph, -torch.ones(1, 4)

    assert network(x).isnan().all()
    assert logits(graph.to("cpu", torch.float64), x.double()).isnan().all()


@pytest.mark.parametrize(
    ("shape", "window", "is_odd"),
    [
        ((1, 40, 3), {"kernel_size": 3, "stride": (1, 2), "padding": (1, 0)}, True),
        ((2, 4, 4), {"kernel_size": 1, "padding": 1}, True),
        ((2, 4, 4), {"kernel_size": 2, "padding": 3, "dilation": 6}, True),
        ((2, 7, 7), {"kernel_size": 3, "padding": 12, "dilation": 12}, False),
        ((1, 40, 3), {"kernel_size": 3, "padding": (1, 0)}, False),
        ((2, 2, 2), {"kernel_size": 3, "stride": 2, "padding": 1}, False),
    ],
)
def test_a_convolution_that_pytorch_can_get_wrong_is_a_departure(tmp_path, shape, window, is_odd):
    network = nn.Sequential(nn.Conv2d(shape[0], 16, **window), nn.Flatten())

    info = read(Files(tmp_path).pt2(network, shape)).info

    assert codes(departures_of(info.model_dump())) == ({"odd_convolution"} if is_odd else set())


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((8, 70, 4), {"scale_factor": (2.0, 2.01), "mode": "nearest"}),
        ((2, 4, 4), {"size": (128, 82), "mode": "nearest-exact"}),
    ],
)
def test_a_resizing_that_depends_on_the_order_in_memory_is_refused(tmp_path, shape, how):
    class Resized(nn.Module):
        def forward(self, x):
            return nn.functional.interpolate(x.permute(0, 3, 1, 2), **how)

    x = torch.rand(1, *shape)
    planar = x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    assert not torch.equal(Resized()(x), Resized()(planar))

    network = nn.Sequential(Resized(), nn.Conv2d(4, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    assert "channels are last" in refusal(
        Files(tmp_path).pt2(network, shape), "unsupported_operator"
    )


def test_any_call_that_pytorch_runs_otherwise_with_channels_last_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(aten_resampling, "_require_any_layout_alike", lambda *_: None)
    resize = nn.Upsample(scale_factor=(2.0, 2.01))
    network = nn.Sequential(resize, nn.Conv2d(4, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    said = refusal(Files(tmp_path).pt2(network, (4, 8, 70)), "unsupported_operator")

    assert "PyTorch and certmark differ" in said


def test_it_is_refused_for_one_channel_too_since_those_can_be_the_batch(tmp_path):
    network = nn.Sequential(
        nn.Upsample(scale_factor=(2.0, 2.01)), nn.Conv2d(1, 2, (16, 140)), nn.Flatten()
    )

    assert "channels are last" in refusal(
        Files(tmp_path).pt2(network, (1, 8, 70)), "unsupported_operator"
    )


@pytest.mark.filterwarnings("ignore:Use of masked_fill_")
@pytest.mark.parametrize("is_copied", [False, True])
def test_filling_an_expanded_tensor_fills_more_than_its_mask_and_is_refused(tmp_path, is_copied):
    class Filled(nn.Linear):
        def forward(self, x):
            gains = torch.zeros(1, 1).expand(1, 2).T
            gains = gains.contiguous() if is_copied else gains
            return super().forward(x + gains.masked_fill_(torch.arange(2)[:, None] < 1, 9.0)[1])

    network, x = Filled(2, 2, bias=False), torch.zeros(1, 2)
    assert network(x).any() != is_copied

    file = Files(tmp_path).pt2(network, (2,))
    if is_copied:
        assert_computes(read(file).graph, network)
    else:
        assert "an expanded tensor" in refusal(file, "unsupported_operator")


@pytest.mark.parametrize("kind", ["contiguous", "channels last", "stored", "viewed", "transposed"])
def test_a_thin_grouped_kernel_with_unusual_strides_is_a_departure(tmp_path, kind):
    """PyTorch's float64 kernels do not mind them, and give the right values."""

    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            kernel = torch.randn(4, 3, 2, 1).permute(0, 2, 1, 3)
            if kind in ("contiguous", "channels last"):
                layout = torch.contiguous_format if kind == "contiguous" else torch.channels_last
                kernel = kernel.clone(memory_format=layout)
            self.kernel = nn.Parameter(kernel.permute(0, 2, 1, 3) if kind == "viewed" else kernel)

        def forward(self, x):
            slide = torch.conv_transpose2d if kind == "transposed" else torch.conv2d
            kernel = self.kernel.permute(0, 2, 1, 3) if kind == "viewed" else self.kernel
            return slide(x.permute(0, 3, 1, 2), kernel, groups=2).flatten(1)

    model, x = read(Files(tmp_path).pt2(network := Grouped(), (3, 2, 4))), torch.rand(2, 3, 2, 4)

    is_odd = kind not in ("contiguous", "channels last")
    assert codes(departures_of(model.info.model_dump())) == (
        {"odd_convolution"} if is_odd else set()
    )
    torch.testing.assert_close(logits(model.graph, x), network.double()(x.double()).float())
