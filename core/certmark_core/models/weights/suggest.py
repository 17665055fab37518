"""Which architectures a file's tensors would fit."""

import math

from certmark_core.models.architectures.catalogue import PLAIN, RESNETS
from certmark_core.models.weights.fit import fit_fixed
from certmark_core.models.weights.fit_plain import fit_plain
from certmark_core.models.weights.layers import Shapes
from certmark_core.models.weights.matching import MisfitError
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions

# Fewer than the smallest of torchvision's classifiers has without its last layer.
_FEWEST_IN_TORCHVISION = 300_000
_BUFFERS = ("running_mean", "running_var", "relative_position_index", "relative_coords_table")


def fitting_architectures(shapes: Shapes, *, ordered: bool) -> list[str]:
    """Ours, or failing those torchvision's. timm has too many to try."""

    def fits(name: str) -> bool:
        fit = fit_plain if name in PLAIN else fit_fixed
        try:
            fit(name, shapes, ModelOptions(), ordered=ordered)
        except MisfitError:
            return False
        except InputError as error:
            return error.code in ("ambiguous_layers", "bad_input_shape")
        return True

    if ours := next((name for name in (*PLAIN, *RESNETS) if fits(name)), None):
        return [ours]
    return [name for name in _same_size_in_torchvision(shapes) if fits(name)]


def _same_size_in_torchvision(shapes: Shapes) -> list[str]:
    """By the published numbers of parameters, which are for 1,000 classes."""
    total = sum(math.prod(shape) for name, shape in shapes.items() if not name.endswith(_BUFFERS))
    if total < _FEWEST_IN_TORCHVISION:
        return []
    from torchvision import models

    totals = {total + (1000 - s[0]) * (s[1] + 1) for s in shapes.values() if len(s) >= 2}
    return [
        f"torchvision:{name}"
        for name in models.list_models(module=models)
        if next(iter(models.get_model_weights(name))).meta["num_params"] in totals
    ]
