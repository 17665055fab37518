"""What bounding one input's margins costs, to certify or to train, known before any work."""

from certmark_core.bounds.linear import ration
from certmark_core.bounds.linear.backward import row_cost
from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.graph.graph import INPUT
from certmark_core.schemas.errors import InputError

# About 2 GB for one input, and about 4 GB of float32 for a step of training.
MAX_ELEMENTS, MAX_HELD = 2**25, 2**30

# A value is held as a box, a centre, a drift and lines, where a plane is held about once.
_COPIES = 4
_CPU_BATCH, _GPU_BATCH = 1 << 22, 1 << 26
_SMOOTHING = "`certify_inputs` with the `method` `smoothing` takes a classifier of any size."


def elements(network: Network, bounds: str = "crown") -> int:
    """Roughly how many numbers one input keeps in memory, apart from batches of rows."""
    held = peak = network.size(INPUT)
    for name in network.nodes:
        held += network.size(name)
        peak = max(peak, held)
        held -= sum(map(network.size, network.spent.get(name, ())))
    # Flat lines leave no slope, unless some path from the input meets no activation.
    direct = {INPUT}
    for name in network.nodes:
        if name not in network.relaxed and direct.intersection(network.sources(name)):
            direct.add(name)
    has_slopes = METHODS[bounds].style != "flat" or network.output in direct
    return _COPIES * peak + has_slopes * (network.classes - 1) * network.size(INPUT)


def batch_size(network: Network) -> int:
    """How many inputs to bound at once."""
    return max(1, (_CPU_BATCH if network.blank.is_cpu else _GPU_BATCH) // elements(network))


def _planned_work(network: Network, bounds: str) -> int:
    """Multiplications for one input, apart from any ration, if no neuron turns out to be stable."""
    method = METHODS[bounds]
    forward = row_cost(network, network.output)[1]
    total = 4 * forward + (0 if method.style == "flat" else (network.classes - 1) * forward)
    if method.refines and not _is_rationed(network, bounds):
        total += method.rows * sum(ration.layer_work(network).values())
    return total


def _is_rationed(network: Network, bounds: str) -> bool:
    return ration.is_rationed(network, METHODS[bounds].rows)


def work(network: Network, bounds: str) -> int:
    """The most multiplications that one input can take."""
    return _planned_work(network, bounds) + ration.RATION * _is_rationed(network, bounds)


def affordable(network: Network, bounds: str) -> list[str]:
    """The methods that `bounds` stands for, cheapest first.

    `best` leaves out the too dear, and takes only `crown` of those that need a ration.
    """
    fitting = [
        name
        for name in METHODS
        if elements(network, name) <= MAX_ELEMENTS
        and _planned_work(network, name) <= ration.MAX_WORK
    ]
    best = [name for name in fitting if name == "crown" or not _is_rationed(network, name)]
    if chosen := best if bounds == "best" else [name for name in fitting if name == bounds]:
        return chosen
    asked = "ibp" if bounds == "best" else bounds
    cause = (
        f"`{asked}` bounds could take {work(network, asked):.1e} multiplications for each input of "
        f"this model; the limit is {ration.MAX_WORK:.0e}."
    )
    if (held := elements(network, asked)) > MAX_ELEMENTS:
        cause = f"Bounding one input would hold {held:,} numbers; the limit is {MAX_ELEMENTS:,}."
    remedy = (
        f"Set `bounds` to `best` or to one of: {', '.join(fitting)}."
        if fitting
        else "Use a smaller model: one with smaller inputs, fewer neurons or fewer classes."
    )
    raise InputError("too_large", cause, f"{remedy} {_SMOOTHING}")


def _held(network: Network, bounds: str) -> int:
    """Roughly how many numbers one input keeps for the backward pass, if no neuron is stable."""
    method = METHODS[bounds]
    values = sum(network.size(name) for name in network.shapes)
    total = values * (4 if method.style == "flat" else 4 + network.classes)
    for depth, node in enumerate(network.activations if method.refines else ()):
        for source in set(network.sources(node.name)) - network.exact:
            row = row_cost(network, source)[0]
            total += method.rows * (depth + 1) * network.size(source) * row
    return _COPIES * total


def most_inputs(network: Network, bounds: str) -> int:
    """How many inputs one step of training can bound. It may be 0."""
    return min(MAX_HELD // _held(network, bounds), ration.MAX_WORK // max(1, work(network, bounds)))
