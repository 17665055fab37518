"""Put the layers of a plain network in the one order in which they can run."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

from certmark_core.models.weights.layers import ambiguous_order, follows_numbering, numbers, stem

Feeds = Callable[[str, str], bool]

_MAX_STEPS = 5_000


def chain_order(layers: Sequence[str], feeds: Feeds, *, ordered: bool) -> list[str] | None:
    """The order in which each layer `feeds` the next, or None if there is none.

    Where shapes allow several, the file's order and the names' numbers decide, unless they
    disagree.
    """

    def runs(order: Sequence[str]) -> bool:
        return all(feeds(one, following) for one, following in pairwise(order))

    if ordered and runs(layers) and follows_numbering(layers):
        return list(layers)
    numbered, complete = _orders(layers, feeds, by_number=True)
    if len(numbered) == 1 and complete and not (ordered and runs(layers)):
        return numbered[0]
    free, complete = _orders(layers, feeds, by_number=False)
    if len(free) == 1 and complete:
        return free[0]
    if len(free) > 1:
        raise ambiguous_order([one for one, other in zip(*free, strict=True) if one != other])
    if free or numbered:
        raise ambiguous_order(layers)
    return None


def _orders(
    layers: Sequence[str], feeds: Feeds, *, by_number: bool
) -> tuple[list[list[str]], bool]:
    """Up to two orders, and whether the search ended before its steps ran out."""
    stems = {layer: stem(layer) if by_number else layer for layer in layers}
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

    found = list(islice(extend([], sorted(layers, key=numbers)), 2))
    return found, steps < _MAX_STEPS
