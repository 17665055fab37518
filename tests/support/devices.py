"""Tests that need a GPU, or that run on each kind of device."""

import pytest
import torch

NEEDS_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CUDA = pytest.param("cuda", marks=NEEDS_CUDA)

on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
