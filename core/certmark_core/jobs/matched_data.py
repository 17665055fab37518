"""A job's data set, with its columns and classes matched to the names of the job's model."""

from certmark_core.data.dataset import Dataset
from certmark_core.data.matching import matched
from certmark_core.jobs.protocol import Inputs


def for_model(data: Dataset, inputs: Inputs, *, with_labels: bool = True) -> Dataset:
    """Never for triggers: a claimant could try names until a suspect's answers matched."""
    class_names = inputs.model("model").info.class_names if with_labels else None
    return matched(data, inputs.model_source("model")[1].feature_names, class_names)
