"""A job's data set, with its columns and classes matched to the names of the job's model."""

from certmark_core.data.dataset import Dataset
from certmark_core.data.matching import matched
from certmark_core.jobs.protocol import Inputs
from certmark_core.schemas.spec import JobSpec

# Triggers and probes are fixed by their digests as they are stored, so they are never matched.
_MATCHED_FIELDS = ("dataset", "test_dataset", "control")


def for_job(data: Dataset, spec: JobSpec, field: str, inputs: Inputs) -> Dataset:
    """The data set in `field` as the job is to see it. A new last layer has no class names."""
    if field not in _MATCHED_FIELDS or "model" not in spec.uploads():
        return data
    return for_model(data, inputs, with_labels=not getattr(spec, "new_head", False))


def for_model(data: Dataset, inputs: Inputs, *, with_labels: bool = True) -> Dataset:
    """Never for triggers: a claimant could try names until a suspect's answers matched."""
    class_names = inputs.model("model").info.class_names if with_labels else None
    return matched(data, inputs.model_source("model")[1].feature_names, class_names)
