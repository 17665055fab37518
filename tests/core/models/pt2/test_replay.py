"""The replay against `torch.export.load`."""

import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import models

from certmark_core.models.aten.lowering import LOWERINGS
from certmark_core.models.pt2.replay import open_program
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support.pt2_files import PROGRAM, Net, X, edited, exported, in_pytorch, member

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:No complete tensor")

OPEN_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture
def replay(read, tmp_path):
    def opened(content):
        read(content)
        return open_program(NamedFile("model.pt2", tmp_path / "upload"))

    return opened


def assert_equal(actual, expected, name=None):
    """Both call the same kernels. But `linear` orders the sums of a ViT's transposed tokens by
    whether its weight asks for a gradient, which moves a logit by about 1e-6.
    """
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 if name == "vit" else 0)


class InPlace(Net):
    def forward(self, x):
        y = super().forward(x.mul_(2).sub_(1))
        y += torch.tensor([1.0, 2.0, 3.0, 4.0]) + torch.ones(4, device="cpu")
        first, second = y.relu_().chunk(2, 1)
        return torch.cat([first - y.max(1, keepdim=True)[0], second.to("cpu", torch.float32)], 1)


class ChannelsLast(Net):
    """Its `view` works only if the convolution's result is laid out channels last."""

    def __init__(self, convert=False):
        super().__init__()
        self.convert = convert

    def forward(self, x):
        y = self.conv(x)
        y = y.contiguous(memory_format=torch.channels_last) if self.convert else y
        return y.permute(0, 2, 3, 1).view(x.shape[0], -1)


def vit():
    torch.manual_seed(0)
    module = models.VisionTransformer(8, 4, 2, 2, 8, 16, num_classes=5)
    nn.init.normal_(module.heads.head.weight)
    return module


MODULES = {
    "batch_norm": Net,
    "softmax": lambda: Net(nn.Softmax(1)),
    "sigmoid": lambda: Net(lambda x: x[:, :1].sigmoid()),
    "in_place": InPlace,
    "converted_layout": lambda: ChannelsLast(convert=True),
    "stored_layout": lambda: ChannelsLast().to(memory_format=torch.channels_last),
    "vit": vit,
}


@pytest.mark.parametrize("name", MODULES)
def test_a_fixed_batch_gives_pytorchs_output(replay, name):
    content, x = exported(MODULES[name]().eval()), X[1:].clone()

    run, batch = replay(content)

    assert batch == 2
    assert_equal(run(x), in_pytorch(content, X[1:]), name)
    assert torch.equal(x, X[1:])
    assert not run(x.requires_grad_()).requires_grad


@pytest.mark.parametrize("name", ["batch_norm", "in_place", "vit"])
def test_an_open_batch_gives_pytorchs_output_at_any_size(replay, name):
    content = exported(MODULES[name]().eval(), dynamic_shapes=OPEN_BATCH)

    run, batch = replay(content)

    assert batch is None
    for x in (X[:1], X, X.repeat(3, 1, 1, 1)):
        assert_equal(run(x), in_pytorch(content, x), name)


def test_a_decomposed_program_gives_pytorchs_output(replay):
    content = exported(Net().eval(), decompose=True)

    assert_equal(replay(content)[0](X[:2]), in_pytorch(content))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_program_runs_in_its_own_precision(replay, dtype):
    module = Net().eval().to(dtype)
    module.scale = module.scale.to(dtype)
    content = exported(module, X[:2].to(dtype))

    output = replay(content)[0](X[:2])

    assert output.dtype == dtype
    assert_equal(output, in_pytorch(content, X[:2].to(dtype)))


def test_the_input_is_laid_out_as_the_example_was(replay):
    example = X[:2].contiguous(memory_format=torch.channels_last)
    content = exported(ChannelsLast().eval(), example)

    assert_equal(replay(content)[0](X[:2]), in_pytorch(content, example))


def test_a_program_from_another_device_runs_on_the_cpu(replay):
    content = exported(InPlace().eval())
    moved = member(content, PROGRAM).replace(b'"type": "cpu"', b'"type": "cuda"')

    assert_equal(replay(edited(content, PROGRAM, moved))[0](X[:2]), in_pytorch(content))


class Tracking(Net):
    def forward(self, x):
        before = self.norm.running_mean.clone()
        return self.norm(self.conv(x)).mean((2, 3)) + before


def test_a_call_meets_the_state_that_the_last_one_left(replay):
    content = exported(Tracking().train())
    module = torch.export.load(io.BytesIO(content)).module()
    first, second = module(X[:2]), module(X[:2])

    run, _ = replay(content)

    assert not torch.allclose(first, second)
    assert_equal(run(X[:2]), first)
    assert_equal(run(X[:2]), second)


def test_neither_our_lowerings_nor_pytorchs_loader_take_part(replay, sound, tmp_path, monkeypatch):
    expected = in_pytorch(sound)
    replay(sound)
    monkeypatch.setattr(torch.export, "load", None)
    for target in LOWERINGS:
        monkeypatch.setitem(LOWERINGS, target, None)

    run, _ = open_program(NamedFile("model.pt2", tmp_path / "upload"))

    assert_equal(run(X[:2]), expected)


def test_an_operator_outside_our_table_is_never_resolved(sound, tmp_path):
    text = member(sound, PROGRAM).replace(b"aten.relu.default", b"aten.sin.default")
    (tmp_path / "upload").write_bytes(edited(sound, PROGRAM, text))

    with pytest.raises(InputError, match=r"not supported: sin\.default"):
        open_program(NamedFile("model.pt2", tmp_path / "upload"))


def test_values_are_freed_after_their_last_use(replay):
    run, _ = replay(exported(Net(nn.Sequential(*[nn.Tanh()] * 20)).eval()))
    results, alive = [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.tanh.default:
                results.append(weakref.ref(result))
                alive.append(sum(each() is not None for each in results))
            return result

    with Watching():
        run(X[:2])

    assert alive == [1] + [2] * 19
