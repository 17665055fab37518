"""Which hardware a worker computes on."""

import torch

from certmark_core.schemas.errors import InputError


def usable_devices(setting: str) -> tuple[str, ...]:
    """The classes of device that this process can serve, the preferred one first."""
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return ("cpu",)
    if not torch.cuda.is_available():
        raise InputError(
            "no_gpu",
            "CERTMARK_DEVICE is `cuda`, but PyTorch finds no CUDA device.",
            "Check the driver and the PyTorch build, or unset CERTMARK_DEVICE.",
        )
    # TF32 keeps ten bits of each product, and a certificate states float32.
    # Setting `fp32_precision` instead would make torch.export and `cudnn.flags` raise.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    return "cuda", "cpu"
