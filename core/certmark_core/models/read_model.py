"""Read a model from a user's files, whatever their format. Nothing in a file is ever run."""

import math
from collections.abc import Sequence

from certmark_core.models.counted import without_unused
from certmark_core.models.folder.files import Folder
from certmark_core.models.formats import ModelFiles, sort_files
from certmark_core.models.model import Model, with_normalisation
from certmark_core.models.single_output import with_two_classes
from certmark_core.models.weights.read_weights import read_weights
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.models import NO_CLASSES, NO_GRAPH, ModelOptions
from certmark_core.schemas.quantised import is_quantised

_FOR_BARE_WEIGHTS = ("architecture", "activation", "checkpoint_key")
_NORMALISED_TWICE = Notice(
    code="normalised_twice",
    message="The file shifts or scales its own input, and `mean` and `std` do so again before it. "
    "Leave them out, unless the file is really given standardised inputs.",
)
_ONE_TEXT = Notice(
    code="one_text_at_a_time",
    message="Results are about each text when it is sent by itself. Batches that are padded on the "
    "right are compared with that on the job's own texts. No batch is covered by any proof.",
)


def read_model(
    files: Sequence[NamedFile], options: ModelOptions, *, as_classifier: bool = True
) -> Model:
    """The model from raw inputs to the logits of two classes or more, or else an `InputError`.

    Unless it is read `as_classifier`, any real outputs will do, and a warning says if they are
    not classes.
    """
    if is_quantised(files):
        raise InputError(
            "no_graph",
            "The model is quantised. This needs a graph over real numbers, which cannot stand for "
            "its rounding to integers.",
            "Use the model from before quantisation. As it is, it can be the suspect of "
            "`verify-ownership` or `trace`.",
        )
    if options.architecture == NO_GRAPH:
        raise InputError(
            "no_graph",
            "This needs to run the model, and it was uploaded as tensors with no graph.",
            "Upload it with its `architecture`, as ONNX or .pt2, or as a Hugging Face folder with "
            "no `architecture`. Tensors alone can be fingerprinted "
            "with no data, certified for that, and traced.",
        )
    if is_folder(file.name for file in files):
        from certmark_core.models.folder.reading import read_folder

        network, options = read_folder(Folder.of(files), options)
    else:
        network = _read_network(sort_files(files), options)
    network = without_unused(network)
    if network.graph.tokens:
        network = _as_text_model(network, options)
    _check_input_range(network.graph.input_shape, options)
    graph, holds_graph = network.graph, network.info.format in ("onnx", "pt2")
    repairs: tuple[Notice, ...] = ()
    warnings = network.info.warnings
    if graph.classes == 1:
        try:
            graph, repairs = with_two_classes(graph, options.output, is_built=not holds_graph)
        except InputError as error:
            if error.code not in NO_CLASSES:
                raise
            warnings += (Notice(code=error.code, message=str(error)),)
    elif options.output:
        message = "The model has an output for each class, so `output` has no effect."
        warnings += (Notice(code="option_unused", message=message),)
    if (options.mean or options.std) and any(w.code == "fixed_preprocessing" for w in warnings):
        warnings += (_NORMALISED_TWICE,)
    graph = with_normalisation(graph, options)
    unused = [f"`{field}`" for field in _FOR_BARE_WEIGHTS if getattr(options, field)]
    if unused and (holds_graph or network.info.library):
        message = f"The file holds its own graph, so this has no effect: {', '.join(unused)}."
        warnings += (Notice(code="option_unused", message=message),)
    model = network.revised(graph, *repairs, warnings=warnings)
    return classifier(model) if as_classifier or graph.tokens else model


def classifier(model: Model) -> Model:
    """The same model, or an `InputError` if its outputs could not be read as classes."""
    for warning in model.info.warnings:
        if warning.code in NO_CLASSES:
            remedy = "As it is, it can be run only to certify a property."
            raise InputError(warning.code, warning.message, remedy)
    return model


def _read_network(upload: ModelFiles, options: ModelOptions) -> Model:
    """The file's own function. A format's reader is imported only when a file needs it."""
    if upload.format == "onnx":
        from certmark_core.models.onnx.onnx_model import read_onnx

        return read_onnx(upload.main, upload.others, options.input_shape)
    if upload.format == "pt2":
        from certmark_core.models.pt2.pt2_model import read_pt2, read_reweighted

        if upload.others:
            return read_reweighted(upload.main, upload.others[0], options.input_shape)
        return read_pt2(upload.main, options.input_shape)
    return read_weights(upload.main, upload.format, options)


def _as_text_model(network: Model, options: ModelOptions) -> Model:
    if given := [f"`{name}`" for name in ("mean", "std") if getattr(options, name)]:
        cause = f"The model takes text, to which this does not apply: {', '.join(given)}."
        raise InputError("bad_option", cause, "Leave it out.")
    warnings = (*network.info.warnings, _ONE_TEXT)
    if options.input_shape not in (None, network.graph.input_shape):
        message = "Each text has a length of its own, so `input_shape` has no effect."
        warnings += (Notice(code="option_unused", message=message),)
    return network.revised(network.graph, warnings=warnings, takes_text=True)


def _check_input_range(input_shape: tuple[int, ...], options: ModelOptions) -> None:
    if options.input_range == "none":
        return
    pairs, features = len(options.input_range) // 2, math.prod(input_shape)
    if pairs not in (1, features):
        raise InputError(
            "bad_input_range",
            f"`input_range` has {pairs:,} pairs, but an input has {features:,} features.",
            "Give one `low,high` pair, one pair per feature, or `none`.",
        )
