"""A fingerprint's key: one value for each marked weight, from a stream cipher.

Every stored fingerprint depends on these very bytes, so nothing here may ever change.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

from certmark_core.schemas.issued import Opening

# k is a whole number of these, which gives it variance 1.
UNIT = 1 / math.sqrt(2)

_CIPHER_BLOCK = 64


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def of(cls, opening: Opening) -> Self:
        return cls(bytes.fromhex(opening.secret))

    def units(self, name: str, start: int, count: int) -> NDArray[np.int8]:
        """k/UNIT for a run of a tensor's elements: the ones in a byte of ChaCha20, less 4.

        The nonce is the start of the SHA-256 of the tensor's name.
        """
        block, skipped = divmod(start, _CIPHER_BLOCK)
        nonce = block.to_bytes(4, "little") + hashlib.sha256(name.encode()).digest()[:12]
        stream = Cipher(algorithms.ChaCha20(self.secret, nonce), None).encryptor()
        drawn = np.frombuffer(stream.update(bytes(skipped + count)), np.uint8, offset=skipped)
        return np.bitwise_count(drawn).view(np.int8) - np.int8(4)

    def like(self, name: str, weight: Tensor) -> Tensor:
        """k for a whole tensor, in its shape and type and on its device."""
        units = torch.from_numpy(self.units(name, 0, weight.numel()))
        return units.to(weight).view(weight.shape) * UNIT
