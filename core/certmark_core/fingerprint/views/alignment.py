"""Match a suspect's tensors to the original's, through renaming, transposing and shuffling.

A tensor is taken as (rows, columns, positions). Lines are compared by the cosine between the
original's values and the suspect's signs, which no rescaling of a neuron changes. A layer can be
matched along one axis once the other is known: unshuffled, as inputs and classes are, or shuffled
as in a neighbouring layer. So each match suggests orders for the rest.

A wrong match loses some score, and never adds to a false one.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from certmark_core.fingerprint.views.vectors import Source, usable
from certmark_core.models.stored.tensors import StoredTensor
from certmark_core.schemas.base import Schema

Tensors = Mapping[str, StoredTensor]

# A tensor has a cosine of about 0.8 with its own signs.
_SAME_COSINE, _CORNER = 0.55, 64
# By how much a sampled line's best match leads its second best, on average.
_CLEAR_LEAD, _LEAST_LEAD, _SAMPLED_LINES = 0.2, 0.06, 16
# Shorter lines cannot be told apart, so they keep the order that a neighbour suggested.
_LEAST_LENGTH = 64
# Beyond the first of these each line takes its best match, even if another has it too.
_MOST_ASSIGNED, _MOST_LINES, _MOST_ELEMENTS = 2048, 16_384, 2**26
# Counted and not timed, so that a second try gives the same answer.
_MOST_MULTIPLICATIONS = 3 * 10**12


class Order(Schema):
    """The original's line i is the suspect's line `index[i]`, times `sign[i]`."""

    index: tuple[int, ...]
    sign: tuple[int, ...]

    @property
    def is_identity(self) -> bool:
        return self.index == tuple(range(len(self.index))) and -1 not in self.sign

    def stretched(self, size: int) -> "Order":
        """After a flatten, each channel is a run of columns."""
        run = range(size // len(self.index))
        return Order(
            index=tuple(line * len(run) + at for line in self.index for at in run),
            sign=tuple(sign for sign in self.sign for _ in run),
        )

    def undone(self, tensor: Tensor, axis: int) -> Tensor:
        sign = torch.tensor(self.sign).view([-1 if at == axis else 1 for at in range(3)])
        return tensor.index_select(axis, torch.tensor(self.index)) * sign


class Placement(Schema):
    """Where one of the original's tensors is in the suspect."""

    source: str
    is_transposed: bool
    orders: tuple[Order | None, Order | None] = (None, None)


class Alignment(Schema):
    """`twins` are further tensors of the suspect that look like one of the original's.

    Only a key could tell which is the marked one, so φ is their sum, each at the same length.
    """

    placements: dict[str, Placement]
    twins: dict[str, list[Placement]]

    @property
    def moves_anything(self) -> bool:
        plain = {name: Placement(source=name, is_transposed=False) for name in self.placements}
        return self.placements != plain or bool(self.twins)

    def source(self, suspect: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Source:
        """The suspect's tensors, put back as the original has them."""

        def restored(name: str) -> StoredTensor | None:
            if (found := self.placements.get(name)) is None:
                return None
            stored, twins = suspect[found.source], self.twins.get(name, [])
            is_in_place = (found.is_transposed, *found.orders) == (False, None, None)
            if is_in_place and stored.shape == shapes[name] and not twins:
                return stored
            values = _reordered(_values(stored, found.is_transposed), found.orders)
            if twins:
                parts = (
                    usable(_values(suspect[t.source], t.is_transposed)) for t in (found, *twins)
                )
                unit = usable(values).norm() / (1 + len(twins))
                values = (
                    torch.stack([F.normalize(part.flatten(), dim=0) for part in parts]).sum(0)
                    * unit
                )
            return StoredTensor.of(values.reshape(shapes[name]), stored.file)

        return restored


def _form(shape: Sequence[int], is_transposed: bool = False) -> tuple[int, int, int]:
    rows, columns = shape[1::-1] if is_transposed else shape[:2]
    return rows, columns, math.prod(shape[2:])


def _values(tensor: StoredTensor, is_transposed: bool = False) -> Tensor:
    values = tensor.whole().reshape(_form(tensor.shape))
    if values.dtype != torch.float64:
        values = values.float()
    return values.transpose(0, 1) if is_transposed else values


def _signs(values: Tensor) -> Tensor:
    return values.sign().float().nan_to_num()


def _reordered(values: Tensor, orders: Sequence[Order | None]) -> Tensor:
    for axis, order in enumerate(orders):
        values = values if order is None else order.undone(values, axis)
    return values


def _lines(values: Tensor, axis: int) -> Tensor:
    """As (lines, length), each of length 1."""
    return F.normalize(values.movedim(axis, 0).flatten(1).float(), dim=1, eps=1e-30)


def _ways(suspect: Tensors) -> Iterator[tuple[str, bool]]:
    for source, tensor in suspect.items():
        yield from ((source, each) for each in (False, True)[: 1 + (_form(tensor.shape)[2] == 1)])


def align(original: Tensors, suspect: Tensors) -> Alignment:
    """`original` holds the tensors to find. It must not be a marked copy."""
    forms = {_form(each.shape) for each in original.values()}
    candidates = {
        name: each
        for name, each in suspect.items()
        if len(each.shape) > 1 and {_form(each.shape), _form(each.shape, True)} & forms
    }
    alike = _unshuffled(original, candidates)
    placed = {name: found[0] for name, found in alike.items()}
    twins = {name: found[1:] for name, found in alike.items() if len(found) > 1}
    taken = {each.source for each in placed.values()}
    search = _Search(
        {n: t for n, t in original.items() if n not in placed and t.size <= _MOST_ELEMENTS},
        {n: t for n, t in candidates.items() if n not in taken and t.size <= _MOST_ELEMENTS},
    )
    return Alignment(placements=placed | search.run(), twins=twins)


def _corner(tensor: StoredTensor) -> Tensor:
    rows, columns, _ = _form(tensor.shape)
    top = tensor.rows(slice(0, min(rows, _CORNER)))
    return usable(top.reshape(len(top), columns, -1)[:, :_CORNER, :_CORNER])


def _unshuffled(original: Tensors, suspect: Tensors) -> dict[str, list[Placement]]:
    """Tensors that are at most renamed or transposed. A corner of each is enough to tell."""
    ours: dict[object, dict[str, Tensor]] = {}
    for name, each in original.items():
        ours.setdefault(_form(each.shape), {})[name] = _lines(_corner(each)[None], 0)[0]
    stacks = {form: torch.stack(list(corners.values())) for form, corners in ours.items()}
    pairs = []
    for source, is_transposed in _ways(suspect):
        if (form := _form(suspect[source].shape, is_transposed)) in ours:
            signs = _signs(_corner(suspect[source]))
            line = _lines((signs.transpose(0, 1) if is_transposed else signs)[None], 0)[0]
            fits = zip(ours[form], (stacks[form] @ line).tolist(), strict=True)
            pairs += [
                (fit, name, source, is_transposed) for name, fit in fits if fit > _SAME_COSINE
            ]
    placed: dict[str, Placement] = {}
    taken = set()
    for _, name, source, is_transposed in sorted(pairs, reverse=True):
        is_affordable = not is_transposed or suspect[source].size <= _MOST_ELEMENTS
        if name not in placed and source not in taken and is_affordable:
            placed[name] = Placement(source=source, is_transposed=is_transposed)
            taken.add(source)
    alike = {name: [each] for name, each in placed.items()}
    for _, name, source, is_transposed in sorted(pairs, reverse=True):
        if name in alike and source not in taken and suspect[source].size <= _MOST_ELEMENTS:
            taken.add(source)
            alike[name].append(Placement(source=source, is_transposed=is_transposed))
    return {name: _truly_alike(original[name], found, suspect) for name, found in alike.items()}


def _truly_alike(ours: StoredTensor, found: list[Placement], suspect: Tensors) -> list[Placement]:
    """Of several whose corners agree, the distinct ones that agree as a whole, or else the best."""
    if len(found) == 1:
        return found
    line = _lines(_values(ours)[None], 0)[0]
    fits: dict[float, Placement] = {}
    for each in found:
        signs = _signs(_values(suspect[each.source], each.is_transposed))
        fits.setdefault(float(_lines(signs[None], 0)[0] @ line), each)
    best, *rest = sorted(fits, reverse=True)[: max(1, _MOST_ELEMENTS // ours.size)]
    return [fits[fit] for fit in (best, *rest) if fit == best or fit > _SAME_COSINE]


@dataclass(frozen=True, order=True)
class _Guess:
    """That `name` is `source`, in the `given` order across the `axis` that is to be matched."""

    lag: float
    name: str
    source: str
    is_transposed: bool
    axis: int
    given: Order | None = field(compare=False)


class _Search:
    def __init__(self, original: Tensors, suspect: Tensors) -> None:
        self._original, self._suspect = dict(original), dict(suspect)
        self._samples = {name: self._sampled(each) for name, each in original.items() if suspect}
        self._guesses: list[_Guess] = []
        self._budget = _MOST_MULTIPLICATIONS

    @staticmethod
    def _sampled(tensor: StoredTensor) -> dict[int, Tensor]:
        """The longest lines along each axis, since a thief's training changes those least."""
        values, found = _values(tensor).float(), {}
        for axis in (axis for axis in (0, 1) if values.shape[axis] <= _MOST_LINES):
            lines = values.movedim(axis, 0)
            longest = lines.flatten(1).norm(dim=1).topk(min(len(lines), _SAMPLED_LINES)).indices
            found[axis] = _lines(lines[longest], 0).view(-1, *lines.shape[1:])
        return found

    def run(self) -> dict[str, Placement]:
        placed: dict[str, Placement] = {}
        known: set[Order] = set()
        untried: list[Order | None] = [None]
        while self._original and self._budget > 0:
            self._guess(untried)
            if not (found := self._best()):
                break
            placed |= found
            orders = [order for each in found.values() for order in each.orders if order]
            # A normalisation may take back a negation before the next layer sees it.
            orders += [Order(index=each.index, sign=(1,) * len(each.sign)) for each in orders]
            untried = [o for o in dict.fromkeys(orders) if o not in known and not o.is_identity]
            known.update(order for order in untried if order)
        return placed

    def _guess(self, orders: Sequence[Order | None]) -> None:
        """Note how well each pair of tensors fits under each of these orders."""
        tries: dict[object, list[tuple[str, Order | None, Tensor]]] = {}
        for name, tensor in self._original.items():
            for axis, sample in self._samples.get(name, {}).items():
                for order in _suggested(
                    orders, sample.shape[1], may_stretch=len(tensor.shape) == 2
                ):
                    moved = sample if order is None else _as_in_suspect(sample, order)
                    tries.setdefault((_form(tensor.shape), axis), []).append((name, order, moved))
        for source, is_transposed in _ways(self._suspect):
            form = _form(self._suspect[source].shape, is_transposed)
            axes = [axis for axis in (0, 1) if (form, axis) in tries and self._budget > 0]
            signs = _signs(_values(self._suspect[source], is_transposed)) if axes else Tensor()
            for axis in axes:
                samples = torch.stack([sample.flatten(1) for *_, sample in tries[form, axis]])
                self._budget -= samples.numel() * form[axis]
                best = F.pad((samples @ _lines(signs, axis).T).abs(), (0, 1)).topk(2).values
                leads = (best[..., 0] - best[..., 1]).mean(1).tolist()
                for (name, order, _), lead in zip(tries[form, axis], leads, strict=True):
                    if lead > _LEAST_LEAD:
                        guess = _Guess(-lead, name, source, is_transposed, axis, order)
                        heapq.heappush(self._guesses, guess)

    def _best(self) -> dict[str, Placement]:
        """Every clear match, or failing that the least unclear one."""
        found: dict[str, Placement] = {}
        while self._guesses and self._budget > 0:
            if found and -self._guesses[0].lag < _CLEAR_LEAD:
                break
            guess = heapq.heappop(self._guesses)
            if guess.name in self._original and guess.source in self._suspect:
                found[guess.name] = self._placed(guess)
        return found

    def _placed(self, guess: _Guess) -> Placement:
        ours = _values(self._original.pop(guess.name))
        signs = _signs(_values(self._suspect.pop(guess.source), guess.is_transposed))
        orders = {guess.axis: None, 1 - guess.axis: guess.given}
        across = ours.shape[1 - guess.axis]
        is_long = across <= _MOST_LINES and ours.numel() // across >= _LEAST_LENGTH
        for axis in (guess.axis, 1 - guess.axis, guess.axis) if is_long else (guess.axis,):
            self._budget -= ours.numel() * ours.shape[axis]
            theirs = _reordered(signs, [None if at == axis else orders[at] for at in (0, 1)])
            matched = _matched(_lines(ours, axis), _lines(theirs, axis))
            orders[axis] = None if matched.is_identity else matched
        return Placement(
            source=guess.source, is_transposed=guess.is_transposed, orders=(orders[0], orders[1])
        )


def _suggested(
    orders: Sequence[Order | None], size: int, *, may_stretch: bool
) -> Iterator[Order | None]:
    for order in orders:
        if order is None or len(order.index) == size:
            yield order
        elif may_stretch and size % len(order.index) == 0:
            yield order.stretched(size)


def _as_in_suspect(sample: Tensor, order: Order) -> Tensor:
    moved = torch.zeros_like(sample)
    moved[:, torch.tensor(order.index)] = sample * torch.tensor(order.sign)[:, None]
    return moved


def _matched(ours: Tensor, theirs: Tensor) -> Order:
    if len(ours) <= _MOST_ASSIGNED:
        fits = (ours @ theirs.T).abs().nan_to_num().numpy()
        index = torch.from_numpy(linear_sum_assignment(fits, maximize=True)[1])
    else:
        index = torch.cat(
            [(part @ theirs.T).abs().argmax(1) for part in ours.split(_MOST_ASSIGNED)]
        )
    is_negated = torch.linalg.vecdot(ours, theirs[index]) < 0
    return Order(index=index.tolist(), sign=(1 - 2 * is_negated).tolist())
