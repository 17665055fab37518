"""What a statement says of how it was made: the software, and how its model was read."""

from functools import cache
from importlib.metadata import version

from certmark_core.claims.ownership import reading_price
from certmark_core.jobs.protocol import Inputs, Json

_FOUND = {"architecture", "activation", "input_shape", "fixes_input_shape", "repairs"}


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("certmark", "torch", "numba", "numpy", "scipy")}


def read_as(inputs: Inputs) -> Json:
    """The model's options, with what its reading found in place of those that it overrides."""
    options = inputs.model_source("model")[1].model_dump(mode="json")
    return options | inputs.model("model").info.model_dump(mode="json", include=_FOUND)


def option_prices(inputs: Inputs) -> dict[str, float]:
    """log₁₀ of what each reading option multiplies a p-value by. Uploaded labels have no p."""
    if (commitment := inputs.commitment("triggers")) is None:
        return {}
    committed = commitment.model.read_as if commitment.model else None
    return reading_price.prices(read_as(inputs), committed, inputs.dataset("triggers").x.shape[1:])
