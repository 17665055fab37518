"""What an ownership test pays for the options that a job's model was read with."""

from certmark_core.jobs.protocol import Inputs, Json
from certmark_core.statistics import reading_price

_FOUND = {"architecture", "activation", "input_shape", "fixes_input_shape", "repairs"}


def read_as(inputs: Inputs) -> Json:
    """The model's options, with what its reading found in place of those that it overrides."""
    options = inputs.model_source("model")[1].model_dump(mode="json")
    return options | inputs.model("model").info.model_dump(mode="json", include=_FOUND)


def option_prices(inputs: Inputs) -> dict[str, float]:
    """Each log₁₀, by the option's name. Uploaded labels give no p-value, and so have none."""
    if (commitment := inputs.commitment("triggers")) is None:
        return {}
    committed = commitment.model.read_as if commitment.model else None
    return reading_price.prices(read_as(inputs), committed, inputs.dataset("triggers").x.shape[1:])
