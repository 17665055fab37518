"""Give each tensor of an architecture its tensor in a file: by name, or else by order and shape.

"Ours" are the architecture's names and "theirs" the file's. `fc1.bias` has the layer `fc1` and the
leaf `bias`. `ordered` says that the file lists its tensors as their module did.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise

from certmark_core.data.messages import listing, shape_text
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

# The names that the common ResNet programs give to the same layers.
_SYNONYMS = {"shortcut": "downsample", "linear": "fc"}

_Signature = frozenset[tuple[str, tuple[int, ...]]]

Shapes = Mapping[str, tuple[int, ...]]

# What DataParallel, AveragedModel and torch.compile put into the names of the module they wrap.
WRAPPERS = ("module", "_orig_mod")
_BATCH_COUNTER = "num_batches_tracked"

Feeds = Callable[[str, str], bool]

_MAX_STEPS = 5_000


class MisfitError(Exception):
    """The tensors are not those of the architecture. The message is a sentence that says how."""


def match(ours: Shapes, theirs: Shapes, *, ordered: bool) -> dict[str, str]:
    """For each of our names, theirs. Every tensor on both sides must have a partner."""
    named = same_names(ours, theirs)
    if len(named) == len(ours) == len(theirs):
        names = named if all(ours[our] == theirs[their] for our, their in named.items()) else None
    else:
        names = _by_order(ours, theirs, named, ordered)
    if names is None:
        raise MisfitError(_differences(ours, theirs, named))
    return names


def same_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """The names that agree, once wrappers and the likeliest prefix are set aside."""
    our_names, their_names = _by_parts(ours), _by_parts(theirs)
    votes = Counter(
        parts[:cut]
        for parts in their_names
        for cut in range(len(parts))
        if parts[cut:] in our_names
    )
    prefix = min(votes, key=lambda parts: (-votes[parts], len(parts)), default=())
    return {
        name: their_names[prefix + parts]
        for parts, name in our_names.items()
        if prefix + parts in their_names
    }


def _by_parts(names: Iterable[str]) -> dict[tuple[str, ...], str]:
    return {
        tuple(_SYNONYMS.get(part, part) for part in name.split(".") if part not in WRAPPERS): name
        for name in names
    }


def _signatures(shapes: Shapes) -> dict[str, _Signature]:
    return {layer: frozenset(leaves.items()) for layer, leaves in by_layer(shapes).items()}


def _alike(signatures: Mapping[str, _Signature]) -> dict[_Signature, list[str]]:
    groups = defaultdict(list)
    for layer, signature in signatures.items():
        groups[signature].append(layer)
    return groups


def _by_order(
    ours: Shapes, theirs: Shapes, named: Mapping[str, str], ordered: bool
) -> dict[str, str] | None:
    """Pair the layers within each group of equal shapes, since only those can be confused."""
    our_layers, their_layers = _signatures(ours), _signatures(theirs)
    if Counter(our_layers.values()) != Counter(their_layers.values()):
        return None
    in_step = ordered and list(our_layers.values()) == list(their_layers.values())
    namesakes = {our.rpartition(".")[0]: their.rpartition(".")[0] for our, their in named.items()}
    their_groups = _alike(their_layers)
    names: dict[str, str] = {}
    for signature, group in _alike(our_layers).items():
        partners = their_groups[signature]
        if {namesakes.get(layer) for layer in group} == set(partners):
            partners = [namesakes[layer] for layer in group]
        elif not ordered and _one_series(partners) and _one_series(group):
            partners = sorted(partners, key=_numbers)
        elif len(group) > 1 and not (in_step and _follows_numbering(partners)):
            raise _ambiguous_order(partners)
        for our, their in zip(group, partners, strict=True):
            names |= {joined(our, leaf): joined(their, leaf) for leaf, _ in signature}
    return {name: names[name] for name in ours}


def _one_series(layers: list[str]) -> bool:
    """Whether the names differ in their numbers, and in nothing else."""
    distinct = len({tuple(_numbers(layer)) for layer in layers}) == len(layers)
    return distinct and len({_stem(layer) for layer in layers}) == 1


def name_repairs(names: Mapping[str, str]) -> tuple[Notice, ...]:
    prefixes, renamed = set(), {}
    for our, their in names.items():
        if f".{their}".endswith(f".{our}"):
            prefixes.add(their.removesuffix(our))
        else:
            renamed[their.rpartition(".")[0]] = our.rpartition(".")[0]
    repairs = []
    if prefixes - {""}:
        shown = listing(f"`{prefix}`" for prefix in sorted(prefixes - {""}))
        repairs.append(Notice(code="prefix_ignored", message=f"Read past the prefix {shown}."))
    if renamed:
        pairs = listing(f"{their} as {our}" for their, our in renamed.items())
        message = f"Matched layers with other names by their order and shapes: {pairs}."
        repairs.append(Notice(code="layers_matched", message=message))
    return tuple(repairs)


def _differences(ours: Shapes, theirs: Shapes, named: Mapping[str, str]) -> str:
    if 2 * len(named) >= min(len(ours), len(theirs)):
        used = set(named.values())
        missing = [name for name in ours if name not in named]
        left = [name for name in theirs if name not in used]
        wrong = [
            f"{their} is {shape_text(theirs[their])} in place of {shape_text(ours[our])}"
            for our, their in named.items()
            if ours[our] != theirs[their]
        ]
    else:
        missing, left, wrong = _unpaired(ours, theirs), _unpaired(theirs, ours), []
    found = {"Missing": missing, "Left over": left, "Wrong shape": wrong}
    sentences = [f"{title}: {listing(names, 5)}." for title, names in found.items() if names]
    return " ".join(sentences) or "The tensors are grouped into other layers."


def _unpaired(these: Shapes, others: Shapes) -> list[str]:
    """The tensors of `these` for which `others` has none left of the same kind and shape."""
    stock = Counter((name.rpartition(".")[2], shape) for name, shape in others.items())
    unpaired = []
    for name, shape in these.items():
        kind = name.rpartition(".")[2], shape
        stock[kind] -= 1
        if stock[kind] < 0:
            unpaired.append(f"{name} ({shape_text(shape)})")
    return unpaired


def is_counter(name: str) -> bool:
    """Counts of training steps, which play no part in what a network computes."""
    return name.rpartition(".")[2] in (_BATCH_COUNTER, "n_averaged")


def counter_beside(name: str) -> str:
    """The name that BatchNorm's count of batches would have in the same layer as `name`."""
    return joined(name.rpartition(".")[0], _BATCH_COUNTER)


def joined(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}" if layer else leaf


def by_layer(shapes: Shapes) -> dict[str, dict[str, tuple[int, ...]]]:
    """`{"fc.bias": s}` as `{"fc": {"bias": s}}`, in the same order."""
    layers: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        layer, _, leaf = name.rpartition(".")
        layers.setdefault(layer, {})[leaf] = shape
    return layers


def _stem(layer: str) -> str:
    """Equal for names that differ only in their numbers."""
    return re.sub(r"[0-9]+", "#", layer)


def _numbers(layer: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", layer)]


def _follows_numbering(layers: Iterable[str]) -> bool:
    """Whether names that differ only in their numbers stand in the order of those numbers."""
    series = defaultdict(list)
    for layer in layers:
        series[_stem(layer)].append(_numbers(layer))
    return all(one == sorted(one) for one in series.values())


def _ambiguous_order(layers: Sequence[str]) -> InputError:
    return InputError(
        "ambiguous_layers",
        f"Neither their shapes, their names nor the file settles the order of {listing(layers)}.",
        "Number the layers in the order in which they run, or upload the model as ONNX or .pt2. "
        "A checkpoint from torch.save keeps its layers' order; safetensors does not.",
    )


def chain_order(layers: Sequence[str], feeds: Feeds, *, ordered: bool) -> list[str] | None:
    """The order in which each layer `feeds` the next, or None if there is none.

    Where shapes allow several, the file's order and the names' numbers decide, unless they
    disagree.
    """

    def runs(order: Sequence[str]) -> bool:
        return all(feeds(one, following) for one, following in pairwise(order))

    if ordered and runs(layers) and _follows_numbering(layers):
        return list(layers)
    numbered, complete = _orders(layers, feeds, by_number=True)
    if len(numbered) == 1 and complete and not (ordered and runs(layers)):
        return numbered[0]
    free, complete = _orders(layers, feeds, by_number=False)
    if len(free) == 1 and complete:
        return free[0]
    if len(free) > 1:
        raise _ambiguous_order([one for one, other in zip(*free, strict=True) if one != other])
    if free or numbered:
        raise _ambiguous_order(layers)
    return None


def _orders(
    layers: Sequence[str], feeds: Feeds, *, by_number: bool
) -> tuple[list[list[str]], bool]:
    """Up to two orders, and whether the search ended before its steps ran out."""
    stems = {layer: _stem(layer) if by_number else layer for layer in layers}
    steps = 0

    def extend(order: list[str], left: list[str]) -> Iterator[list[str]]:
        nonlocal steps
        steps += 1
        if not left:
            yield order
        # Of each numbered series, only the lowest number that is left may come next.
        for layer in {stems[layer]: layer for layer in reversed(left)}.values():
            if steps < _MAX_STEPS and (not order or feeds(order[-1], layer)):
                yield from extend([*order, layer], [other for other in left if other != layer])

    found = list(islice(extend([], sorted(layers, key=_numbers)), 2))
    return found, steps < _MAX_STEPS
