"""Seed the initialisation of modules, which draws from PyTorch's global generator."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw on the CPU from `seed`, and afterwards put the generator back as it was."""
    # PyTorch keeps a seed's low 32 bits alone. After hashing, the others count too.
    folded = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4])
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(folded)
        yield
