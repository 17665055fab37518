"""Read a Hugging Face folder as a model, and run it in its own library."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable, shape_text
from certmark_core.graph.file_graph import PRECISION
from certmark_core.graph.graph import Graph, Head
from certmark_core.graph.hits import with_head
from certmark_core.graph.refusals import refusing
from certmark_core.graph.text_graph import text_graph
from certmark_core.models.aten.capture import capture_text, capture_with_notices
from certmark_core.models.folder import networks
from certmark_core.models.folder.files import Folder, Json
from certmark_core.models.folder.images import Images, images_of, require_same_pixels
from certmark_core.models.folder.loaded_network import require_same_names, require_same_network
from certmark_core.models.folder.loaders import require_one_reading, stored_tensors, tensors_of
from certmark_core.models.folder.processors import has_processor
from certmark_core.models.folder.tokenizer import text_settings
from certmark_core.models.formats import format_of, sort_files
from certmark_core.models.model import Model, sizes_of
from certmark_core.models.overlap import overlap_notices
from certmark_core.models.stored.opening import require_unambiguous
from certmark_core.models.weights.read_weights import under_file_names
from certmark_core.models.weights.state_dict import checked_copies
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import CONFIG
from certmark_core.schemas.models import Library, ModelInfo, ModelOptions

_USUAL_SHAPE = (3, 224, 224)
_TYPE_KEYS = ("dtype", "torch_dtype")


def read_folder(folder: Folder, options: ModelOptions) -> tuple[Model, ModelOptions]:
    """The network alone, and `options` with the folder's normalisation where they give none."""
    config = folder.document(CONFIG)
    if not folder.is_onnx or networks.is_regression(config):
        networks.require_classifier(config)
    require_one_reading(folder)
    is_image = networks.is_timm(config) or config.get("model_type") in networks.IMAGE_TYPES
    is_image |= folder.is_onnx and has_processor(folder)
    images = images_of(folder, options) if is_image else Images()
    filled = images.filling(options)
    require_unambiguous(folder.files)
    shape = filled.input_shape
    if folder.is_onnx:
        from certmark_core.models.onnx.onnx_model import read_onnx

        upload, text = sort_files(folder.weights), None if is_image else text_settings(folder)
        model = read_onnx(upload.main, upload.others, shape, text)
    else:
        model = _read_weights(folder, (shape or _USUAL_SHAPE) if is_image else None)
    if is_image and not shape:
        images = images_of(
            folder, options.model_copy(update={"input_shape": model.graph.input_shape})
        )
    if is_image:
        require_same_pixels(folder, images, model.graph.input_shape)
    with refusing(CONFIG):
        found: Json = {"class_names": _class_names(config, model)}
    # With no names at all, a pipeline may guess ImageNet's, by which no data is matched here.
    is_named = found["class_names"] or config.get("id2label") or config.get("label_names")
    if is_named and model.graph.classes > 1:
        require_same_names(folder, found["class_names"], model.graph.classes)
    if not model.graph.tokens:
        found["assumptions"] = tuple(_assumptions(filled, model))
    repairs = images.repairs(options)
    if shape and not (options.input_shape or model.info.fixes_input_shape):
        message = f"Took `input_shape` {','.join(map(str, shape))} from the folder."
        repairs.append(Notice(code="folder_shape", message=message))
    return model.revised(model.graph, *repairs, **found), filled


def _library(folder: Folder) -> Library:
    return "timm" if networks.is_timm(folder.document(CONFIG)) else "transformers"


def _read_weights(folder: Folder, image_shape: tuple[int, ...] | None) -> Model:
    stored = stored_tensors(folder)
    tensors, conversions = checked_copies({name: each.clone() for name, each in stored.items()})
    network, config = networks.build(folder, tensors), folder.document(CONFIG)
    apart = dict(network.module.named_parameters()) | dict(network.module.named_buffers())
    taken = {theirs: stored[theirs] for ours, theirs in network.names.items() if ours in apart}
    doubts = overlap_notices(taken, taken)
    del stored, taken  # A loader is about to make another copy.
    if image_shape is not None:
        # Only the listed types of `transformers` are built, and any of timm's.
        batch = 1 if _library(folder) == "transformers" else 2
        captured, of_kernels = capture_with_notices(network.module, image_shape, batch)
        doubts += of_kernels
        graph = under_file_names(captured, network.names, tensors)
    else:
        text = text_settings(folder)
        at_length = capture_text(network.module, text.lengths[-1], text.pad)
        graph = text_graph(
            lambda n: under_file_names(at_length(n), network.names, tensors), text, text.lengths
        )
    graph, repairs = replace(graph, head=_pipeline_head(config, graph.classes)), list(conversions)
    # `from_pretrained` converts the weights to the type that the configuration names.
    if not repairs and any(config.get(key) not in (None, "float32") for key in _TYPE_KEYS):
        repairs.append(PRECISION)
    require_same_network(
        folder,
        network.own,
        tensors,
        in_float32=PRECISION.code not in {each.code for each in repairs},
    )
    repairs += doubts
    if idle := [name for name in tensors if name not in network.names.values()]:
        message = f"Left out tensors that the network does not load: {listing(idle)}."
        repairs.append(Notice(code="extras_ignored", message=message))
    info = ModelInfo(
        format=next(filter(None, map(format_of, folder.weights))),
        library=_library(folder),
        architecture=None,
        activation=None,
        input_shape=graph.input_shape,
        repairs=tuple(repairs),
        fixes_input_shape=image_shape is None,
        **sizes_of(graph),
    )
    return Model(graph, info)


def _pipeline_head(config: Json, classes: int) -> Head:
    """What a `transformers` pipeline applies before it ranks the classes, which can then tie."""
    is_each = classes == 1 or config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if is_each else "softmax"


def _class_names(config: Json, model: Model) -> tuple[str, ...] | None:
    """Wherever a library or an ONNX graph keeps them. None if `transformers` made them all up."""
    made_up = tuple(f"LABEL_{number}" for number in range(model.graph.classes))
    places = [config.get("id2label"), config.get("label_names")]
    if networks.is_timm(config):
        places += map(networks.timm_published(config).get, ("label_names", "labels"))
    found = {model.info.class_names or made_up}
    for given in filter(None, places if len(made_up) > 1 else ()):
        pairs = enumerate(given) if type(given) is list else given.items()
        names = {int(number): printable(str(name), 100) for number, name in pairs}
        found.add(tuple(names.get(number, usual) for number, usual in enumerate(made_up)))
    if len(found := found - {made_up}) > 1:
        raise InputError(
            "class_names_differ",
            f"The folder names its classes both {' and '.join(sorted(map(listing, found)))}.",
            f"Make the names in {CONFIG} agree with each other, and with an ONNX file's own.",
        )
    return next(iter(found), None)


def _assumptions(filled: ModelOptions, model: Model) -> list[Notice]:
    found = []
    if not (filled.input_shape or model.info.fixes_input_shape):
        message = f"The folder gives no size, so inputs are {shape_text(model.info.input_shape)}."
        found.append(Notice(code="input_shape", message=message))
    if not (filled.mean or filled.std):
        message = (
            "The folder gives no normalisation, so none is applied. Save the image processor in "
            "it, or give `mean` and `std`."
        )
        found.append(Notice(code="normalisation", message=message))
    return found


def open_library(
    folder: Folder, graph: Graph, weights: Mapping[str, Tensor]
) -> tuple[str, Callable[..., Tensor]]:
    """The library's name, and the model as it loads it, with `weights` for those of their names."""
    tensors, library = tensors_of(folder), _library(folder)
    tensors |= {name: each.to(tensors[name].dtype) for name, each in weights.items()}
    module = networks.build(folder, tensors, as_deployed=True).module
    dtype = next(module.parameters()).dtype

    @torch.inference_mode()
    def run(x: Tensor, *mask: Tensor) -> Tensor:
        return with_head(graph.head, module(x if graph.tokens else x.to(dtype), *mask).float())

    return f"{library} {version(library)}", run
