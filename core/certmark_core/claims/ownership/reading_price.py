"""What the ownership test pays for the options with which a suspect was read.

A claimant who knows the labels can search through options for more matches. So each option has
one free value, which was fixed before the labels were drawn, and any other value multiplies p.
Over all other values of one option, the reciprocals of these prices sum to at most 1/32.
docs/methods/watermarks.md shows why the p-value has room for that.

A checker prices signed evidence again, and corrects a p-value that paid less than it finds.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import UploadRecord

Shape = tuple[int, ...]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

# Half of an option's 1/32 goes to its second value, and half to all the others.
SHARE = 64
MOST_ARCHITECTURES = 10_000
# As a log₁₀. No p-value is below 1e-300.
UNPAYABLE = 301.0
# Of at most 100 dictionaries in a checkpoint, each has under two prefixes for each of its tensors.
_MOST_KEYS = 100 * 2 * 20_000
_MOST_AXES = 5

WELL_KNOWN: tuple[Normalisation, ...] = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10, in its four usual versions
    ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),  # CIFAR-100
    ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.286,), (0.353,)),  # Fashion-MNIST
    ((0.5,), (0.5,)),
    ((0.0,), (0.00392157,)),  # Pixels from 0 to 255.
    ((0.0,), (255.0,)),
)
_UNCHANGED: Normalisation = ((0.0,), (1.0,))


def prices(
    read_as: Mapping[str, Any], committed: Mapping[str, Any] | None, trigger_shape: Sequence[int]
) -> dict[str, float]:
    """The log₁₀ of each price that is not 1, by the option's name.

    `read_as` is how the suspect was read, and `committed` is `Commitment.read_as`.
    """
    ours, before = _options(read_as), _options(committed or {})
    found = _normalisation_prices(read_as, committed or {}, tuple(trigger_shape))
    # An option that only repeats what the graph tells changes nothing.
    if _has_repair(read_as, "output_stated"):
        # Where the graph does tell, that reading is the free one.
        is_told = _has_repair(read_as, "output_overridden")
        outputs = (None, before.output) if is_told else (before.output,)
        found["output"] = _price(ours.output, outputs, math.log10(2))
    if not read_as.get("fixes_input_shape") and ours.input_shape is not None:
        found["input_shape"] = _shape_price(ours, before, tuple(trigger_shape))
    if ours.architecture is not None:
        names = _library_name(ours), (_library_name(before), None)
        found["architecture"] = _price(*names, math.log10(MOST_ARCHITECTURES))
        # The same weights could be put in the committed program, which is the free network.
        if names == (None, (None, None)) and committed and _is_program(committed):
            found["network"] = math.log10(SHARE)
        activations = ours.activation or "relu", (before.activation or "relu", "relu")
        found["activation"] = _price(*activations, math.log10(2)) if ours.activation else 0
        keys = ours.checkpoint_key, (None, before.checkpoint_key)
        found["checkpoint_key"] = _price(*keys, math.log10(_MOST_KEYS))
    return {option: price for option, price in found.items() if price}


def network_price(
    read_as: Mapping[str, Any], digests: Collection[str], committed: UploadRecord | None
) -> float:
    """The log₁₀ price of reading a suspect's weights through a `.pt2` that came beside them.

    That file can hold any network and any constants, so no p-value is small enough to pay for it,
    unless it is the commitment's own model. `digests` are those of the suspect's files.
    """
    if not _has_repair(read_as, "weights_replaced"):
        return 0.0
    is_fixed = committed and committed.read_as["format"] == "pt2" and committed.sha256 in digests
    return 0.0 if is_fixed else UNPAYABLE


def _normalisation_prices(
    read_as: Mapping[str, Any], committed: Mapping[str, Any], stored: Shape
) -> dict[str, float]:
    """Only the committed scaling is free, whether a folder gives it or it is typed."""
    applied, before = _applied(read_as), _applied(committed)
    taken, taken_before = _taken_from_folder(read_as), _taken_from_folder(committed)
    chosen = _normalisation(read_as)
    fixed: Normalisation | None = _normalisation(committed)
    if applied and before:
        shapes = [tuple(each.get("input_shape") or ()) for each in (read_as, committed)]
        if all(_scale_alike(pair, shapes, stored) for pair in zip(applied, before, strict=True)):
            return {}
        # The committed numbers may be typed and yet lie along another axis.
        fixed = fixed if taken and chosen == _UNCHANGED else None
        taken_before = taken and taken_before
    return {
        "mean and std": _price(chosen, (fixed, _UNCHANGED), _normalisation_count(chosen)),
        # An option that is left out means whatever the image processor beside it says.
        "image processor": math.log10(2 * SHARE) * (taken != taken_before),
    }


def _applied(read_as: Mapping[str, Any]) -> Normalisation | None:
    """None if a folder gave values that the reading does not record."""
    if _taken_from_folder(read_as):
        return _normalisation(read_as["normalisation"]) if read_as.get("normalisation") else None
    return _normalisation({field: read_as.get(field) for field in ("mean", "std")})


def _scale_alike(lists: Sequence[Sequence[float]], shapes: Sequence[Shape], stored: Shape) -> bool:
    """Whether two lists, for inputs of two shapes, give each element of a trigger one value."""
    values = [np.array(each, np.float32) for each in lists]
    if all(shapes) and math.prod(shapes[0]) == math.prod(shapes[1]):
        values = [_by_element(*pair, stored) for pair in zip(values, shapes, strict=True)]
    return np.array_equal(values[0], values[1])


def _by_element(values: NDArray[np.float32], shape: Shape, stored: Shape) -> NDArray[np.float32]:
    """A `mean` or `std` as it is applied, with an image's channels first, as a flat input has."""
    size = math.prod(shape)
    if shape == (size,) and math.prod(stored) == size:
        shape = natural_shape(stored)
    if len(values) == size:
        spread = values.reshape(shape)
    elif len(values) == shape[0]:
        spread = np.broadcast_to(values, shape[::-1]).T
    elif len(values) in (1, shape[-1]):
        spread = np.broadcast_to(values, shape)
    else:
        return values
    # Flat triggers are fed as they are stored, whatever the shape.
    is_last = len(stored) > 1 and len(shape) == 3 and natural_shape(shape) != shape
    return (np.moveaxis(spread, -1, 0) if is_last else spread).flatten()


def _taken_from_folder(read_as: Mapping[str, Any]) -> str | None:
    """The sentence that lists the `mean` and `std` that a reading took from a folder."""
    repairs = read_as.get("repairs", ())
    return next((r["message"] for r in repairs if r["code"] == "folder_normalisation"), None)


def _is_program(read_as: Mapping[str, Any]) -> bool:
    return read_as.get("format") == "pt2" and not _has_repair(read_as, "weights_replaced")


def _has_repair(read_as: Mapping[str, Any], code: str) -> bool:
    return any(repair["code"] == code for repair in read_as.get("repairs", ()))


def _options(read_as: Mapping[str, Any]) -> ModelOptions:
    """Unchecked, since a found `input_shape` may have more axes than the option takes."""
    fields: dict[str, Any] = {field: read_as.get(field) for field in ModelOptions.model_fields}
    return ModelOptions.model_construct(**fields)


def _price(value: object, favoured: Sequence[object], log10_count: float) -> float:
    """The first of `favoured` is free and the second cheap. The rest pay for how many they are."""
    if value == favoured[0]:
        return 0.0
    return math.log10(SHARE) + (0 if value in favoured else log10_count)


def _library_name(options: ModelOptions) -> str | None:
    """None for our own architectures, of which at most one fits any weights."""
    return options.architecture if ":" in (options.architecture or "") else None


def natural_shape(stored: Shape) -> Shape:
    """That of a stored input, with an image's channels first."""
    if len(stored) == 3 and stored[2] in (1, 3) and stored[0] not in (1, 3):
        return (stored[2], *stored[:2])
    return (1, *stored) if len(stored) == 2 else stored


def _shape_price(ours: ModelOptions, before: ModelOptions, stored: Shape) -> float:
    shape, size, natural = tuple(ours.input_shape or ()), math.prod(stored), natural_shape(stored)
    fixed = tuple(before.input_shape or natural)
    if ours.architecture == "mlp":
        # It flattens its input, so these are the same to it. Its weights fit only one size.
        alike = (size,), natural[natural[0] == 1 :]
        is_told = before.architecture == "mlp" and math.prod(fixed) == math.prod(shape)
        shape = natural if shape in alike else shape
        fixed = fixed if is_told and fixed not in alike else natural
    # Data fits a shape of its own size, or of three times that if grey is repeated.
    return _price(shape, (fixed, natural), math.log10(shape_count(size) + shape_count(3 * size)))


def shape_count(size: int) -> int:
    """How many values of `input_shape` hold `size` numbers."""
    powers, prime = [], 2
    while prime * prime <= size:
        powers.append(0)
        while size % prime == 0:
            size, powers[-1] = size // prime, powers[-1] + 1
        prime += 1
    powers += [1] * (size > 1)
    return sum(
        math.prod(math.comb(power + axes - 1, power) for power in powers)
        for axes in range(1, _MOST_AXES + 1)
    )


def _normalisation(read_as: Mapping[str, Any]) -> Normalisation:
    """Two readings get the same value only if they scale inputs alike."""
    replaces = _has_repair(read_as, "normalisation_replaced")

    def spelt(given: Sequence[float] | None, unchanged: tuple[float, ...]) -> tuple[float, ...]:
        if not given:
            return unchanged
        values = tuple(given[:1] if len(set(given)) == 1 else given)
        # In a folder, no option means the folder's own value, so a typed 0 or 1 is another choice.
        # It is spelt twice over, as nothing else is.
        return values * 2 if replaces and values == unchanged else values

    return spelt(read_as.get("mean"), _UNCHANGED[0]), spelt(read_as.get("std"), _UNCHANGED[1])


def _normalisation_count(chosen: Normalisation) -> float:
    """Half the share is for the well-known values, and half for typed digits."""
    if chosen in WELL_KNOWN:
        return math.log10(2 * len(WELL_KNOWN))
    return math.log10(2) + sum(map(log10_list_count, chosen))


def log10_list_count(values: Sequence[float]) -> float:
    """Over all lists of numbers, the reciprocals of these counts sum to at most 1.

    Half is for fractions with a common number of decimals, and half for numbers of any size.
    """
    length = {1: 2, 3: 4}.get(len(values), 4 * len(values) * (len(values) + 1))
    counts = [sum(map(_log10_number_count, values))]
    if all(0 <= value < 1 for value in values):
        decimals = max(1, *(-int(_typed(value).as_tuple().exponent) for value in values))
        counts.append(math.log10(decimals * (decimals + 1)) + decimals * len(values))
    return math.log10(2 * length) + min(counts)


def _typed(value: float) -> Decimal:
    """The fewest digits that give this float."""
    return Decimal(repr(float(value))).normalize()


def _log10_number_count(value: float) -> float:
    """For the sign, the number of digits, the digits, and the place of the first one."""
    if value == 0:
        return math.log10(4)
    typed = _typed(value)
    digits, place = len(typed.as_tuple().digits), typed.adjusted()
    doublings = (1 if value > 0 else 2) + digits + abs(place + 1)
    return doublings * math.log10(2) + math.log10(9 * 3) + digits - 1
