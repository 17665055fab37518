"""Read a model from a user's files, whatever their format. Nothing in a file is ever run."""

from collections.abc import Sequence

from certmark_core.models.ends import check_input_range, with_normalisation, with_two_classes
from certmark_core.models.formats import format_of, unknown_format
from certmark_core.models.model import Model
from certmark_core.models.weights.read import read_weights
from certmark_core.schemas.base import Notice
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions


def read_model(files: Sequence[NamedFile], options: ModelOptions) -> Model:
    """The model from raw inputs to the logits of two classes or more, or else an `InputError`."""
    [file] = files
    kind = format_of(file)
    if kind is None:
        raise unknown_format(file)
    model = read_weights(file, kind, options)
    check_input_range(model.graph.input_shape, options)
    graph = with_two_classes(with_normalisation(model.graph, options))
    repairs = model.info.repairs
    if model.graph.classes == 1:
        message = "Read the single logit z as the two classes (0, z)."
        repairs += (Notice(code="single_logit", message=message),)
    return Model(
        graph, model.info.model_copy(update={"classes": graph.classes, "repairs": repairs})
    )
