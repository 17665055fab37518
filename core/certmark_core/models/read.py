"""Read a model from a user's files, whatever their format. Nothing in a file is ever run."""

from collections.abc import Sequence

from certmark_core.models.counted import without_unused
from certmark_core.models.ends import check_input_range, with_normalisation
from certmark_core.models.model import Model
from certmark_core.models.pt2.read import read_pt2
from certmark_core.models.reweighted import read_reweighted
from certmark_core.models.single_output import with_two_classes
from certmark_core.models.upload import Upload, sort_files
from certmark_core.models.weights.read import read_weights
from certmark_core.schemas.base import Notice
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

_FOR_BARE_WEIGHTS = ("architecture", "activation", "checkpoint_key")


def read_model(files: Sequence[NamedFile], options: ModelOptions) -> Model:
    """The model from raw inputs to the logits of two classes or more, or else an `InputError`."""
    upload = sort_files(files)
    network = without_unused(_read_network(upload, options))
    check_input_range(network.graph.input_shape, options)
    graph, holds_graph = network.graph, upload.format in ("onnx", "pt2")
    repairs, warnings = network.info.repairs, network.info.warnings
    if graph.classes == 1:
        graph, notices = with_two_classes(graph, options.output, is_built=not holds_graph)
        repairs += notices
    elif options.output:
        message = "The model has an output for each class, so `output` has no effect."
        warnings += (Notice(code="option_unused", message=message),)
    graph = with_normalisation(graph, options)
    unused = [f"`{field}`" for field in _FOR_BARE_WEIGHTS if getattr(options, field)]
    if unused and holds_graph:
        message = f"The file holds its own graph, so this has no effect: {', '.join(unused)}."
        warnings += (Notice(code="option_unused", message=message),)
    changes = {"classes": graph.classes, "repairs": repairs, "warnings": warnings}
    return Model(graph, network.info.model_copy(update=changes))


def _read_network(upload: Upload, options: ModelOptions) -> Model:
    if upload.format == "onnx":
        from certmark_core.models.onnx.read import read_onnx

        return read_onnx(upload.main, upload.others, options.input_shape)
    if upload.format != "pt2":
        return read_weights(upload.main, upload.format, options)
    if upload.others:
        return read_reweighted(upload.main, upload.others[0], options.input_shape)
    return read_pt2(upload.main, options.input_shape)
