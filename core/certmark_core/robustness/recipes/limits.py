"""Which models a recipe with bounds can train, known before any work starts."""

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.backward import row_cost
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import METHODS
from certmark_core.graph.graph import Graph
from certmark_core.schemas.errors import InputError

# Both are for one step: about 4 GB of float32, and about a minute of one core.
MAX_HELD = 2**30
MAX_WORK = 3 * 10**11

_COPIES = 4


def network_to_train(graph: Graph) -> Network:
    """Refuse a graph that bounds cannot pass through."""
    try:
        return Network(graph)
    except InputError as error:
        remedy = "The recipes `at` and `plain` take any model."
        raise InputError(error.code, str(error), remedy) from error


def held(network: Network, bounds: str) -> int:
    """Roughly how many numbers one input keeps for the backward pass, if no neuron is stable."""
    method = METHODS[bounds]
    values = sum(network.size(name) for name in network.shapes)
    total = values * (4 if method.style == "flat" else 4 + network.classes)
    if method.refines:
        sides = 2 if method.style == "adaptive" else 1
        for depth, node in enumerate(network.activations):
            if (source := str(node.inputs[0])) not in network.exact:
                total += sides * (depth + 1) * network.size(source) * row_cost(network, source)[0]
    return _COPIES * total


def most_inputs(network: Network, bounds: str) -> int:
    """How many inputs one step can bound. It may be 0."""
    return min(MAX_HELD // held(network, bounds), MAX_WORK // max(1, cost.work(network, bounds)))
