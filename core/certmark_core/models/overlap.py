"""Find weights that may be one set of numbers or several, so that no radius can be measured."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from certmark_core.data.messages import listing
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelInfo

_CODE = "weights_overlap"


def overlap_notices(stored: Mapping[str, Tensor], weights: Collection[str]) -> list[Notice]:
    """`stored` are as the file holds them, with one name for each that the graph keeps apart."""
    return unclear_notices(_overlapping(stored, weights))


def _overlapping(stored: Mapping[str, Tensor], weights: Collection[str]) -> list[str]:
    """The names in each storage that holds one of `weights`, and some number more than once."""
    groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        groups[tensor.untyped_storage().data_ptr()][name] = tensor
    return [
        name
        for group in groups.values()
        if not group.keys().isdisjoint(weights) and _overlap(list(group.values()))
        for name in group
    ]


def unclear_notices(names: Collection[str]) -> list[Notice]:
    """For tensors that share numbers in the file, although the network does not tie them."""
    message = f"These tensors share stored numbers, but are apart in the network: {listing(names)}."
    return [Notice(code=_CODE, message=message)] if names else []


def is_expanded(tensor: Tensor) -> bool:
    """Whether it repeats its elements along an axis."""
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements are one number in another way, as in the windows of `unfold`."""
    once = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    return _overlap([once])


def _overlap(views: list[Tensor]) -> bool:
    """Whether views of one storage reach any of its bytes twice."""
    if all(view.is_contiguous() for view in views):
        spans = sorted((view.data_ptr(), view.nbytes) for view in views if view.nbytes)
        return any(start + size > later for (start, size), (later, _) in pairwise(spans))
    reached = torch.zeros(views[0].untyped_storage().nbytes(), dtype=torch.bool)
    for view in views:
        width = view.element_size()
        steps = [step * width for step in view.stride()]
        start = int(view.storage_offset()) * width
        reached.as_strided((*view.shape, width), (*steps, 1), start).fill_(True)
    return int(reached.count_nonzero()) < sum(view.nbytes for view in views)


def require_apart(info: ModelInfo) -> None:
    """Counted once, they could move apart unseen. Counted twice, a change would seem too short."""
    for repair in info.repairs:
        if repair.code == _CODE:
            raise _counted_twice(repair.message)


def shared_marks(marked: Mapping[str, Tensor]) -> list[Notice]:
    """For the tensors of a fingerprint, each of which is to count in full."""
    names = _overlapping(marked, marked)
    message = (
        f"Some stored numbers stand in several places of {listing(names)}, so a copy in this form "
        "can be traced, but not certified."
    )
    return [Notice(code=_CODE, message=message)] if names else []


def require_own_numbers(marked: Mapping[str, Tensor]) -> None:
    for notice in shared_marks(marked):
        raise _counted_twice(notice.message)


def _counted_twice(cause: str) -> InputError:
    return InputError(
        "uncounted_weights",
        f"{cause} A radius could count those numbers once or more than once.",
        "Give each weight its own numbers with `.clone()` and save it again, or use one "
        "parameter in every place and export the model as .pt2.",
    )
