"""Give each tensor of an architecture its tensor in a file: by name, or else by order and shape."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from certmark_core.models.messages import listed, shape_text
from certmark_core.models.weights.layers import (
    WRAPPERS,
    Shapes,
    ambiguous_order,
    by_layer,
    follows_numbering,
    joined,
    numbers,
    stem,
)
from certmark_core.schemas.base import Notice

# The names that the common ResNet programs give to the same layers.
_SYNONYMS = {"shortcut": "downsample", "linear": "fc"}

_Signature = frozenset[tuple[str, tuple[int, ...]]]


class MisfitError(Exception):
    """The tensors are not those of the architecture. The message is a sentence that says how."""


@dataclass(frozen=True)
class Match:
    """`names` takes each of the architecture's names to the file's."""

    names: dict[str, str]
    repairs: tuple[Notice, ...] = ()


def match(ours: Shapes, theirs: Shapes, *, ordered: bool) -> Match:
    """Pair every tensor of the architecture, `ours`, with every tensor of the file, `theirs`."""
    named = same_names(ours, theirs)
    if len(named) == len(ours) == len(theirs):
        names = named if all(ours[our] == theirs[their] for our, their in named.items()) else None
    else:
        names = _by_order(ours, theirs, named, ordered)
    if names is None:
        raise MisfitError(_differences(ours, theirs, named))
    return Match(names, name_repairs(names))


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
    """Layers can be confused only with others of the same shapes, so each such group is settled."""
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
            partners = sorted(partners, key=numbers)
        elif len(group) > 1 and not (in_step and follows_numbering(partners)):
            raise ambiguous_order(partners)
        for our, their in zip(group, partners, strict=True):
            names |= {joined(our, leaf): joined(their, leaf) for leaf, _ in signature}
    return {name: names[name] for name in ours}


def _one_series(layers: list[str]) -> bool:
    distinct = len({tuple(numbers(layer)) for layer in layers}) == len(layers)
    return distinct and len({stem(layer) for layer in layers}) == 1


def name_repairs(names: Mapping[str, str]) -> tuple[Notice, ...]:
    prefixes, renamed = set(), {}
    for our, their in names.items():
        if f".{their}".endswith(f".{our}"):
            prefixes.add(their.removesuffix(our))
        else:
            renamed[their.rpartition(".")[0]] = our.rpartition(".")[0]
    repairs = []
    if prefixes - {""}:
        shown = listed(f"`{prefix}`" for prefix in sorted(prefixes - {""}))
        repairs.append(Notice(code="prefix_ignored", message=f"Read past the prefix {shown}."))
    if renamed:
        pairs = listed(f"{their} as {our}" for their, our in renamed.items())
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
    sentences = [f"{title}: {listed(names, 5)}." for title, names in found.items() if names]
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
