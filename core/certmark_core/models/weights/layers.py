"""What tensor names say about layers: which belong together, and which comes first."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from certmark_core.models.messages import listed
from certmark_core.schemas.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]

# What DataParallel, AveragedModel and torch.compile put into the names of the module they wrap.
WRAPPERS = ("module", "_orig_mod")
BATCH_COUNTER = "num_batches_tracked"


def is_counter(name: str) -> bool:
    """Counts of training steps, which play no part in what a network computes."""
    return name.rpartition(".")[2] in (BATCH_COUNTER, "n_averaged")


def joined(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}" if layer else leaf


def by_layer(shapes: Shapes) -> dict[str, dict[str, tuple[int, ...]]]:
    """`{"fc.bias": s}` as `{"fc": {"bias": s}}`, in the same order."""
    layers: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        layer, _, leaf = name.rpartition(".")
        layers.setdefault(layer, {})[leaf] = shape
    return layers


def stem(layer: str) -> str:
    """Equal for names that differ only in their numbers."""
    return re.sub(r"[0-9]+", "#", layer)


def numbers(layer: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", layer)]


def follows_numbering(layers: Iterable[str]) -> bool:
    """Whether names that differ only in their numbers stand in the order of those numbers."""
    series = defaultdict(list)
    for layer in layers:
        series[stem(layer)].append(numbers(layer))
    return all(one == sorted(one) for one in series.values())


def ambiguous_order(layers: Sequence[str]) -> InputError:
    return InputError(
        "ambiguous_layers",
        f"Neither their shapes, their names nor the file settles the order of {listed(layers)}.",
        "Number the layers in the order in which they run, or upload the model as ONNX or .pt2. "
        "A checkpoint from torch.save keeps its layers' order; safetensors does not.",
    )
