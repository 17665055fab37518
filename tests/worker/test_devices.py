"""The choice of a device, with stand-ins for cards that work and cards that do not."""

import os
import subprocess
import sys
import warnings
from unittest.mock import Mock

import pytest
import torch

from certmark_core.schemas.errors import InputError
from certmark_worker import TORCH_ENVIRONMENT, devices
from certmark_worker.devices import is_broken, require_gpu, usable_devices
from support.fake_cuda import fake_cuda

NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """A card that works, in a process that has not tried it yet."""
    monkeypatch.setattr(torch.backends, "cudnn", Mock())  # Their switches would outlast the test.
    monkeypatch.setattr(torch.backends.cuda, "matmul", Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    devices._obstacle.cache_clear()
    with fake_cuda() as card:
        yield card
    devices._obstacle.cache_clear()


def old_card(monkeypatch):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=torch.AcceleratorError(f"{NO_IMAGE}\nTip")))
    return NO_IMAGE


def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(OLD_DRIVER, stacklevel=1))
    return OLD_DRIVER


def no_cudnn(monkeypatch):
    monkeypatch.setattr(torch, "conv2d", Mock(side_effect=RuntimeError("CUDNN_STATUS_ARCH")))
    return "CUDNN_STATUS_ARCH"


@pytest.mark.parametrize("setting", ["auto", "cuda"])
def test_a_card_is_used_once_it_has_run_a_kernel(card, setting):
    assert usable_devices("cpu") == ("cpu",)
    assert card.peak == 0
    assert usable_devices(setting) == ("cuda", "cpu")
    assert card.peak > 0


@pytest.mark.parametrize("fault", [old_card, old_driver, no_cudnn])
def test_an_unusable_card_is_passed_over_or_refused_with_the_reason(fault, monkeypatch, caplog):
    reason = fault(monkeypatch)

    assert usable_devices("auto") == ("cpu",)
    assert [(r.levelname, f"({reason})" in r.message) for r in caplog.records] == [
        ("WARNING", True)
    ]
    with pytest.raises(InputError, match=reason) as refusal:
        usable_devices("cuda")
    assert refusal.value.code == "no_gpu"


def test_a_machine_with_no_card_needs_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with caplog.at_level("INFO"):
        assert usable_devices("auto") == ("cpu",)
    assert not caplog.records


@pytest.mark.slow
def test_a_parent_process_has_the_card_tried_elsewhere(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="finds no CUDA device"):
        require_gpu()
    assert card.peak == 0


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        torch.OutOfMemoryError("CUDA out of memory."),
        InputError("diverged", "It diverged.", "Try again."),
    ],
)
def test_after_any_other_error_the_card_says_whether_it_is_broken(error):
    usable_devices("auto")
    assert is_broken(torch.AcceleratorError(ILLEGAL))
    assert not is_broken(error)
    torch.cuda.synchronize.side_effect = torch.AcceleratorError(ILLEGAL)
    assert is_broken(error)


def test_a_worker_on_the_cpu_is_not_restarted_for_a_card_that_it_does_not_use(monkeypatch):
    torch.cuda.synchronize.side_effect = torch.AcceleratorError(NO_IMAGE)
    old_card(monkeypatch)
    usable_devices("auto")
    assert not is_broken(ValueError())


def test_asking_starts_no_context(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert not is_broken(ValueError())
    assert (card.peak, torch.cuda.synchronize.called) == (0, False)


def printed(code, environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


# The switches belong to the process, so they are tried in one of its own.
ON_A_GPU = """
import torch
from unittest.mock import patch
from certmark_worker.devices import usable_devices

with patch("certmark_worker.devices._obstacle", return_value=None):
    assert usable_devices("auto") == ("cuda", "cpu")
torch.export.export(torch.nn.Conv2d(1, 1, 1), (torch.zeros(2, 1, 2, 2),))
with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
    pass
print(torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision())
"""


@pytest.mark.slow
def test_a_gpu_worker_turns_tf32_off_and_can_still_read_and_train():
    assert printed(ON_A_GPU, os.environ) == ["False", "highest"]


COMPILED_OPERATORS = """
from torch._native import registry
from torch._native.dsl_registry import dsl_registry
for language in dsl_registry.list_all_dsls():
    print(*registry.get_dsl_operations(language))
"""


@pytest.mark.slow
def test_a_workers_environment_leaves_no_operator_to_a_compiler():
    usual = {name: value for name, value in os.environ.items() if name not in TORCH_ENVIRONMENT}
    assert printed(COMPILED_OPERATORS, usual | TORCH_ENVIRONMENT) == []
    # The only one, and so the only one that the stand-in for a GPU looks out for.
    assert printed(COMPILED_OPERATORS, usual) == ["bmm"] * torch.backends.cuda.is_built()
