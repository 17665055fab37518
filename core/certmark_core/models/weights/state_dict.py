"""The named tensors of a safetensors file or a checkpoint, checked and in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certmark_core.graph.refusals import MAX_STORED_ELEMENTS, require_within
from certmark_core.models.formats import Format
from certmark_core.models.messages import listed
from certmark_core.models.weights.candidates import Candidate, choose
from certmark_core.models.weights.checkpoint import load_checkpoint
from certmark_core.models.weights.layers import Shapes, is_counter
from certmark_core.models.weights.safetensors_file import identity, load_safetensors
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile


@dataclass(frozen=True)
class StateDict:
    source: Candidate
    repairs: tuple[Notice, ...]

    @property
    def ordered(self) -> bool:
        """Whether the tensors stand as their module listed them. Sorted names tell nothing."""
        return list(self.tensors) != sorted(self.tensors)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """As stored, and not yet copied."""
        source = self.source
        return {name: t for name, t in source.tensors.items() if name.startswith(source.prefix)}

    @property
    def shapes(self) -> Shapes:
        return {name: tuple(t.shape) for name, t in self.tensors.items() if not is_counter(name)}


def open_state_dict(file: NamedFile, kind: Format, key: str | None) -> StateDict:
    content = load_safetensors(file) if kind == "safetensors" else load_checkpoint(file)
    source = choose(content, key)
    _require_affordable(source.tensors)
    state = StateDict(source, _repairs(content, source))
    _require_usable(state.tensors)
    return state


def _repairs(content: object, source: Candidate) -> tuple[Notice, ...]:
    assert isinstance(content, dict)
    top = [key for key in content if isinstance(key, str)]
    left = [key for key in top if not f"{source.path}.".startswith(f"{key}.")]
    if not source.path:
        left = [key for key in left if key not in source.tensors]
    left += [name for name in source.tensors if not name.startswith(source.prefix)]
    repairs = []
    if source.path or source.prefix:
        repairs.append(Notice(code="unwrapped", message=f"Read the weights under `{source.key}`."))
    if left:
        message = f"Left out what is saved beside the weights: {listed(left)}."
        repairs.append(Notice(code="extras_ignored", message=message))
    return tuple(repairs)


def checked_copies(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], tuple[Notice, ...]]:
    """Dense copies, floating-point ones as float32. Names of one tensor share one copy."""
    _require_affordable(tensors)
    _require_usable(tensors)
    made: dict[object, Tensor] = {}
    for tensor in tensors.values():
        if identity(tensor) not in made:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            dense = torch.contiguous_format
            made[identity(tensor)] = tensor.detach().to(dtype, copy=True, memory_format=dense)
    copies = {name: made[identity(tensor)] for name, tensor in tensors.items()}
    if bad := [name for name, tensor in copies.items() if not tensor.isfinite().all()]:
        raise InputError(
            "non_finite_weights",
            f"These tensors hold NaN, or values that are infinite in float32: {listed(bad)}.",
            "Training probably diverged: upload an earlier checkpoint.",
        )
    stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    return copies, tuple(_conversion(dtype) for dtype in sorted(stored - {torch.float32}, key=str))


def _require_usable(tensors: dict[str, Tensor]) -> None:
    if odd := [name for name, tensor in tensors.items() if not _is_usable(tensor)]:
        raise InputError(
            "unsupported_tensor",
            f"These tensors are empty, complex or of under 16 bits: {listed(odd)}.",
            "Save the weights as float32, float16, bfloat16 or float64.",
        )


def _is_usable(tensor: Tensor) -> bool:
    # Eight-bit floats come with scales, and mean nothing without them.
    tiny = tensor.is_floating_point() and tensor.element_size() < 2
    return tensor.numel() > 0 and not tensor.is_complex() and not tiny


def _conversion(dtype: torch.dtype) -> Notice:
    verb = "Rounded" if dtype == torch.float64 else "Widened"
    return Notice(
        code="precision_changed",
        message=f"{verb} {str(dtype).removeprefix('torch.')} tensors to float32. "
        "Results are about the model in float32.",
    )


def _require_affordable(tensors: dict[str, Tensor]) -> None:
    # A view can repeat a few stored numbers any number of times, so bytes are no guide.
    require_within(sum(t.numel() for t in tensors.values()), MAX_STORED_ELEMENTS, "elements")
