"""Which devices a worker can use, and when its GPU has become unusable."""

import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import torch

from certmark_core.schemas.errors import InputError

log = logging.getLogger(__name__)

_NO_CARD = "PyTorch finds no CUDA device"


def usable_devices(setting: str) -> tuple[str, ...]:
    """The classes of device that this process can serve, the preferred one first."""
    if setting == "cpu":
        return ("cpu",)
    if obstacle := _obstacle():
        if setting == "cuda":
            raise _refusal(obstacle)
        level = logging.DEBUG if obstacle == _NO_CARD else logging.WARNING
        log.log(level, "The worker uses the CPU, because %s.", obstacle)
        return ("cpu",)
    # TF32 keeps ten bits of each product, and a certificate states float32.
    # Setting `fp32_precision` instead would make torch.export and `cudnn.flags` raise.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    return "cuda", "cpu"


def require_gpu() -> None:
    """Refuse as `usable_devices("cuda")` would, for a process that will not use the GPU itself.

    The trial runs in a child, since a process that has run a kernel holds memory on the card.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        if obstacle := child.submit(_obstacle).result():
            raise _refusal(obstacle)


def is_broken(error: BaseException) -> bool:
    """Whether this process's CUDA context is unusable after `error`, so that only a restart helps.

    Running out of memory leaves it usable. cuBLAS and cuDNN report a broken context as a plain
    RuntimeError, and a job may reword any error, so the card itself is asked about all others.
    """
    if isinstance(error, torch.AcceleratorError):
        return True
    # A worker that fell back to the CPU may hold a context that never worked.
    if not torch.cuda.is_initialized() or _obstacle():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@cache
def _obstacle() -> str | None:
    """Why the GPU could not be used when this process first tried it, or None if it could."""
    # PyTorch only warns of a driver that is too old.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return f"{_NO_CARD} ({_first_line(warned[0].message)})" if warned else _NO_CARD
    # A card that the wheel has no code for counts as available. So try one of PyTorch's own
    # kernels, one of cuDNN's and one of cuBLAS's.
    try:
        ones = torch.ones(2, 2, 2, 2, device="cuda")
        sums = torch.conv2d(ones, ones).view(2, 2)
        (sums @ sums).sum().item()
    except Exception as error:  # Starting CUDA raises several types that share no other base.
        return f"PyTorch {torch.__version__} cannot run on the GPU ({_first_line(error)})"
    return None


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


def _refusal(obstacle: str) -> InputError:
    return InputError(
        "no_gpu",
        f"CERTMARK_DEVICE is `cuda`, but {obstacle}.",
        "Check that the card and its driver suit this PyTorch build, or unset CERTMARK_DEVICE.",
    )
