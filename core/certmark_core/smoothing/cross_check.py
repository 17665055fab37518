"""Hold one draw of a fast path against the plain interpreter, in float64.

A kernel that returns wrong values says nothing, and its hits would be counted like any others.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from certmark_core.graph.agreement import unexplained_gap
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import Rules, interpret
from certmark_core.schemas.errors import InputError

# One input is checked for this many that a run of draws evaluates, within these limits.
_EVALUATIONS_PER_ROW, _LEAST_ROWS, _MOST_ROWS = 1000, 3, 32


def spread(count: int, most: int) -> Tensor:
    """Up to `most` rows of `count`, with the first and the last among them."""
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def kernel_error(gap: float) -> InputError:
    return InputError(
        "kernel_disagrees",
        "This worker's fast kernels do not give what the plain interpreter gives in float64: "
        f"they differ by {gap:.2g}, which rounding does not explain. Nothing is certified.",
        "If the job adds noise, try less: it may carry values beyond the range of float32. "
        "Otherwise this is a fault in certmark, PyTorch or the machine. Try another worker, and "
        "please report the model's layers and the worker's processor.",
    )


@torch.inference_mode()
def require_plain_agrees(
    graph: Graph,
    x: Tensor,
    noisy: Mapping[str, Tensor],
    fast: Tensor,
    draws: int,
    roots: Mapping[int, Tensor] | None = None,
) -> None:
    """`fast` are the logits of all of `x` under `noisy`, in the first of a run of `draws`.

    Where noise was moved to a layer's outputs, `roots` holds the factor that the fast path used,
    by the identity of the layer's normals. No factor is unique, so its products are compared.
    """
    wanted = min(max(draws * len(x) // _EVALUATIONS_PER_ROW, _LEAST_ROWS), _MOST_ROWS)
    rows, wide = spread(len(x), wanted).to(x.device), graph.to(x.device, torch.float64)
    tensors = {name: tensor.double() for name, tensor in noisy.items()}
    by_input = {key: root.view(len(x), -1, len(root)) for key, root in (roots or {}).items()}
    # An input that is not finite spoils the factors of later ones, which then only miss.
    for root in by_input.values():
        rows = rows[root[rows].isfinite().flatten(1).all(1)]
    if not len(rows):
        return
    factors = {key: root[rows].flatten(0, 1) for key, root in by_input.items()}
    keys = [id(noisy[str(node.inputs[2])]) for node in graph.nodes if node.op == "with_noise"]

    def reference(rules: Rules) -> list[Tensor]:
        products = []

        def with_noise(clean: Tensor, seen: Tensor, normals: Tensor, bias: Tensor | None) -> Tensor:
            products.append(_products(seen.reshape(-1, seen.shape[-1])))
            total = clean + (factors[id(normals)] @ normals).view(clean.shape)
            return total if bias is None else total + bias

        moved: dict[str, Callable[..., Tensor]] = {
            "double": Tensor.double,
            "double_linear": lambda seen, weight: rules["linear"](seen, weight, None),
            "root": Tensor.double,
            "with_noise": with_noise,
        }
        return [interpret(wide, {**rules, **moved}, x[rows].double(), tensors), *products]

    theirs = [fast[rows].double(), *(_products(factors[key]) for key in keys)]
    if (gap := unexplained_gap(theirs, reference)) is not None:
        raise kernel_error(gap)


def _products(rows: Tensor) -> Tensor:
    return rows @ rows.T
