"""The stand-in for a GPU, held against PyTorch's own fake tensors where they know the rule."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from support.fake_cuda import DeviceFault, fake_cuda


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def batch_norm_under_vmap():
    x, each = ones(4, 8, 6, 6, 3).permute(0, 1, 4, 2, 3), ones(3)
    return torch.vmap(lambda x: F.batch_norm(x, each, each, each, each))(x)


CALLS = {
    "sum of two devices": lambda: ones(3) + torch.ones(3),
    "sum with a number": lambda: ones(3) + torch.tensor(1.0),
    "product": lambda: ones(3, 3) @ torch.ones(3, 3),
    "join": lambda: torch.cat([ones(3), torch.ones(3)]),
    "gather": lambda: ones(3).gather(0, torch.arange(3)),
    "mask": lambda: torch.where(torch.ones(3) > 0, ones(3), 0),
    "a view": lambda: ones(4)[::2].view(2, 1),
    "a new one": lambda: torch.zeros_like(ones(3)).new_ones(2),
    "a new one elsewhere": lambda: torch.zeros_like(ones(3), device="cpu"),
    "to another's device": lambda: torch.ones(3).to(ones(1)),
    "to another type": lambda: ones(3).to(torch.float64),
    "from numbers": lambda: ones(3).new_tensor([1.0, 2.0]),
    "back": lambda: ones(3).cpu(),
    "vmap": lambda: torch.vmap(torch.sum)(ones(3, 2)),
    "batch norm under vmap": batch_norm_under_vmap,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_fails_or_lands_where_pytorch_says(call):
    def outcome(setting, error):
        try:
            with setting:
                return CALLS[call]().device.type
        except error:
            return "fails"

    assert outcome(fake_cuda(), DeviceFault) == outcome(FakeTensorMode(), RuntimeError)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ones(3).numpy(),
        lambda: np.asarray(ones(3)[1:]),
        lambda: ones(3).normal_(generator=torch.Generator()),
        lambda: torch.rand(3, generator=torch.Generator(), device="cuda"),
        lambda: torch.rand(3, generator=torch.Generator("cuda")),
        lambda: torch.ones(3)[ones(1, dtype=torch.int64)],
        lambda: torch.tensor(0.0).add_(ones()),
        lambda: ones(2, 2, dtype=torch.int64) @ ones(2, 2, dtype=torch.int64),
        lambda: torch.ops.mkldnn._linear_pointwise(ones(2, 2), ones(2, 2), None, "none", [], ""),
        lambda: ThreadPoolExecutor(1).submit(ones(3).__rsub__, torch.ones(3)).result(),
    ],
)
def test_what_else_cuda_forbids_is_refused(call):
    with fake_cuda(), pytest.raises(DeviceFault):
        call()


def test_gradients_and_copies_have_the_right_device():
    with fake_cuda():
        home = torch.ones(3)
        weight = home.to("cuda").requires_grad_()
        weight[torch.tensor([0])].square().sum().backward()
        assert (home.is_cuda, weight.grad.is_cuda) == (False, True)
        assert weight.grad.cpu().numpy().tolist() == [2, 0, 0]


def test_memory_runs_out_and_comes_back():
    with fake_cuda(capacity=1000) as card:
        held = ones(200)
        with pytest.raises(torch.OutOfMemoryError):
            held.exp()
        assert held[:50].exp().is_cuda
        del held
    assert (card.used, card.peak, card.refusals) == (0, 1000, 1)
