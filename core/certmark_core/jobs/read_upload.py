"""The service's own job, which reads an upload and reports what it holds."""

from collections.abc import Callable, Sequence

from certmark_core.claims.ownership.commitment import read_seal
from certmark_core.data.dataset import Dataset
from certmark_core.jobs.protocol import Inputs, Outcome, one_step_kind
from certmark_core.models.model import Model
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import is_bare
from certmark_core.schemas.models import NO_GRAPH, ModelOptions
from certmark_core.schemas.quantised import is_quantised
from certmark_core.schemas.reading import Reading, ReadUpload, UnbuiltInfo

_QUANTISED = Notice(
    code="quantised",
    message="The model is quantised, so it is read as tensors with no graph. `verify-ownership` "
    "runs it in ONNX Runtime; no other job can run it.",
)


def model_reading(
    files: Sequence[NamedFile], options: ModelOptions, read: Callable[[], Model]
) -> tuple[Reading, Model | None]:
    """With the model that `read` gives, unless the files are taken as tensors alone.

    A folder whose network cannot be built is taken so, since it can still be fingerprinted.
    """
    doubts = [_QUANTISED] if options.architecture is None and is_quantised(files) else []
    if not (doubts or options.architecture == NO_GRAPH):
        try:
            return reading_of(model := read(), files), model
        except InputError as error:
            if not is_bare(files, options):
                raise
            message = f"The folder is read as tensors with no graph. {error}"
            doubts.append(Notice(code="no_graph", message=message))
    from certmark_core.models.stored.opening import read_tensors

    info = read_tensors(files, options)
    return Reading(info=UnbuiltInfo(**dict(info), warnings=doubts) if doubts else info), None


def reading_of(read: Model | Dataset, files: Sequence[NamedFile]) -> Reading:
    if isinstance(read, Dataset) and len(files) == 1:
        return Reading(info=read.info, seal=read_seal(files[0].path, read.x, read.y))
    return Reading(info=read.info)


def read(spec: ReadUpload, inputs: Inputs) -> Outcome:
    if spec.model is not None:
        source = inputs.model_source("model")
        return Outcome(model_reading(*source, lambda: inputs.any_model("model"))[0])
    if spec.property is not None:
        return Outcome(Reading(info=inputs.property_of("property").info))
    return Outcome(reading_of(inputs.dataset("dataset"), inputs.dataset_files("dataset")))


KIND = one_step_kind(read)
