"""A quantised ONNX file's answers, which ONNX Runtime gives since certmark has no graph for it.

Dynamic quantisation scales each value by its batch's extremes. So every input is run alone, and its
answer hangs on nothing that a claimant could arrange.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import examples
from certmark_core.data.messages import listing, printable
from certmark_core.data.tokens import MAX_VOCABULARY, PADDING, Tokens
from certmark_core.graph import refusals
from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import refusing, require_within
from certmark_core.graph.text_graph import TextSettings
from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.images import Images, images_of, require_same_pixels
from certmark_core.models.folder.loaders import require_one_reading
from certmark_core.models.folder.tokenizer import require_same_ids, text_settings
from certmark_core.models.formats import sort_files
from certmark_core.models.model import folders_normalisation, normalised, with_normalisation
from certmark_core.models.onnx.labels import labels_of
from certmark_core.models.onnx.onnx_model import Signature, signature_of
from certmark_core.models.onnx.onnx_text import fixed_sizes, text_inputs_of
from certmark_core.models.onnx.protobuf import parse_model, stored_tensors
from certmark_core.models.onnx.runtime_process import NAME, RunFailedError, run_apart
from certmark_core.models.onnx.session import AFTER_SCORES, as_declared, with_tensors_inside
from certmark_core.models.onnx.translate import operator_of
from certmark_core.models.single_output import CUTS, stated_notices
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.models import ModelOptions, Output

HOW = f"{NAME} on a CPU, one input at a time"

# Each try would give other answers.
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The runtime's own, which its quantisers and optimiser write. Some that are not here load files.
_CONTRIBUTED = """
    QuantizeLinear DequantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM MatMulIntegerToFloat
    MatMulNBits QGemm QAttention QLinearAdd QLinearMul QLinearConcat QLinearConv QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax QLinearWhere QLinearAveragePool QLinearGlobalAveragePool
    FusedConv FusedGemm FusedMatMul Gelu BiasGelu FastGelu QuickGelu SkipLayerNormalization
"""
_BEYOND_STANDARD = {f"com.microsoft.{name}" for name in _CONTRIBUTED.split()} | AFTER_SCORES


@dataclass(frozen=True)
class Answered:
    """`classes` has None for a tie. `read_as` is what a statement says of how they were got."""

    classes: list[int | None]
    read_as: dict[str, Any]


def answers_of(
    files: Sequence[NamedFile], options: ModelOptions, data: Dataset, folder: Path
) -> Answered:
    hub = Folder.of(files) if is_folder(file.name for file in files) else None
    upload, given_as = sort_files(hub.weights if hub else files), options.model_dump(mode="json")
    repairs: list[Notice] = []
    if hub:
        require_one_reading(hub)
    with refusing(upload.main.name):
        model = with_tensors_inside(_runnable(parse_model(upload.main.path)), upload.others)
        labels, content = labels_of(model), model.SerializeToString()
        stored = {proto.name for proto in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in stored]
        if text_inputs_of(inputs):
            signature, rows = _texts(inputs, hub, data)
        else:
            images = images_of(hub, options) if hub else Images()
            repairs, options = images.repairs(options), images.filling(options)
            signature = signature_of(labels.scored if labels else model, options.input_shape)
            if hub:
                require_same_pixels(hub, images, signature.input_shape)
            rows = [[row] for row in _inputs(signature, options, data)]
    label = labels.output if labels else None
    try:
        given = run_apart(content, rows, signature.copies, label, folder)
    except RunFailedError as error:
        raise _cannot_run(printable(str(error), 300)) from error
    if labels:
        given, repairs = [labels.number_of(each) for each in given], [*repairs, labels.notice]
    elif any(isinstance(each, float) for each in given):
        given, notices = _of_two_classes(given, options.output)
        repairs += notices
    found = {
        "architecture": None,
        "input_shape": signature.input_shape,
        "fixes_input_shape": signature.is_fixed,
        "repairs": [each.model_dump() for each in repairs],
        "run_in": HOW,
        **folders_normalisation(repairs, options),
    }
    return Answered(given, given_as | found)


def _runnable(model: onnx.ModelProto) -> onnx.ModelProto:
    stored = stored_tensors(model.graph)
    unknown = set()
    for node in model.graph.node:
        name = operator_of(node)
        is_standard = name == node.op_type and onnx.defs.has(name)
        mode = "".join(node.input[2:]) if name == "Dropout" else ""
        is_inline = mode in stored and not stored[mode].external_data
        may_drop = mode and (not is_inline or numpy_helper.to_array(stored[mode]).any())
        if may_drop or name.startswith(_RANDOM):
            raise _cannot_run(f"its {printable(name)} may give other answers each time")
        has_graph = any(each.HasField("g") for each in node.attribute)
        if has_graph or not (is_standard or name in _BEYOND_STANDARD):
            unknown.add(name)
    if unknown:
        raise _cannot_run(
            f"the service runs no branch, loop or custom operator: {listing(unknown)}"
        )
    return model


def _inputs(signature: Signature, options: ModelOptions, data: Dataset) -> Any:
    shape = signature.input_shape
    x, _ = examples(data, slice(None), shape, torch.device("cpu"))
    batch = (signature.copies or 1) * x[0].numel()
    require_within(batch, refusals.MAX_LIVE_ELEMENTS, "elements in one batch")
    x = normalised(with_normalisation(Graph((), shape, 0, {}), options), x)
    return x.numpy().astype(helper.tensor_dtype_to_np_dtype(signature.input_type))


def _texts(
    inputs: Sequence[onnx.ValueInfoProto], hub: Folder | None, data: Dataset
) -> tuple[Signature, list[list[NDArray[Any]]]]:
    """Each text with no padding, unless the file fixes its number of tokens."""
    roles, text = text_inputs_of(inputs), text_settings(hub) if hub else TextSettings()
    copies, length = fixed_sizes(roles["ids"])
    most = length or text.lengths[-1]
    require_within((copies or 1) * most, MAX_VOCABULARY, "tokens in one batch")
    tokens, rows = Tokens(MAX_VOCABULARY, text.pad, text.tokenizer), []
    tokens.require_whole(data.x, most)
    if hub:
        require_same_ids(hub.files, tokens, data.x)
    for row in tokens.rows(data.x, [most]):
        used = row != PADDING
        given = {"ids": np.where(used, row, text.pad), "mask": used, "types": np.zeros_like(row)}
        by_name = {each.name: given[role][: length or used.sum()] for role, each in roles.items()}
        rows.append([as_declared(each, by_name[each.name]) for each in inputs])
    return Signature((most,), roles["ids"].type.tensor_type.elem_type, True, copies or 1), rows


def _of_two_classes(
    outputs: Sequence[float | None], stated: Output | None
) -> tuple[list[int | None], list[Notice]]:
    """Outputs that all lie within 0 to 1 are probabilities. The labels play no part in that."""
    is_bounded = all(each is None or 0 <= each <= 1 for each in outputs)
    seen: Output = "probability" if is_bounded else "logit"
    kind = stated or seen
    cut = CUTS[kind]
    notices = [Notice(code=f"single_{kind}", message=f"Class 1 wins above {cut:g}.")]
    notices += stated_notices(kind, seen) * (kind != seen)
    return [None if each is None or each == cut else int(each > cut) for each in outputs], notices


def _cannot_run(why: str) -> InputError:
    return InputError(
        "cannot_run",
        f"Only ONNX Runtime can give a quantised model's answers, and not this one's: {why}.",
        "Run it yourself on the triggers' inputs.zip, and give its answers as `predictions`.",
    )
