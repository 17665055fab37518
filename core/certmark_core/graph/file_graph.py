"""The steps that the readers of ONNX and `.pt2` share.

They settle the input's shape, prove that inputs are independent, and remove a final softmax.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from certmark_core.data.messages import listing
from certmark_core.graph import shaping
from certmark_core.graph.batching import batched_graph
from certmark_core.graph.graph import Graph, Head
from certmark_core.graph.independence import single_example
from certmark_core.graph.open_batch import Translate, require_any_batch_alike
from certmark_core.graph.refusals import MAX_BATCH, WITH_THE_FILE_ALONE, require_within
from certmark_core.graph.trace import Operand, Trace, Value, varying
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelInfo

EVALUATION_MODE = Notice(
    code="evaluation_mode",
    message="The model was exported in training mode. It runs in evaluation mode instead: "
    "BatchNorm uses its running statistics and Dropout does nothing.",
)
PRECISION = Notice(
    code="precision_changed",
    message="The model holds half- or double-precision numbers. It runs in float32, and a "
    "certificate is about that model. To certify a file as it runs, export it in float32: "
    'skl2onnx does so for `X[:1].astype("float32")`.',
)
_BATCH_ADDED = Notice(
    code="batch_added",
    message="The file takes one example, with no batch axis. It now takes any number of inputs.",
)

_HEADS: dict[str, Head] = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "log": "log_softmax",
    "sigmoid": "sigmoid",
}


@dataclass(frozen=True)
class FileGraph:
    """A file's own graph, and what was repaired in reading it.

    `repeated` gives the axis of each tensor that is stored once per example of a batch.
    """

    graph: Graph
    repairs: tuple[Notice, ...]
    repeated: dict[str, int]
    fixes_input_shape: bool
    warnings: tuple[Notice, ...] = ()

    def describe(
        self, format: str, repairs: Sequence[Notice], warnings: Sequence[Notice]
    ) -> ModelInfo:
        graph = self.graph
        return ModelInfo(
            format=format,
            architecture=None,
            activation=None,
            input_shape=graph.input_shape,
            classes=graph.classes,
            dimension=sum(tensor.numel() for tensor in graph.weights.values()),
            weights={name: tuple(tensor.shape) for name, tensor in graph.weights.items()},
            buffers={name: tuple(tensor.shape) for name, tensor in graph.buffers.items()},
            repairs=tuple({notice.code: notice for notice in (*repairs, *self.repairs)}.values()),
            warnings=(*warnings, *self.warnings),
            fixes_input_shape=self.fixes_input_shape,
        )


def read_graph(
    translate: Translate, declared: Sequence[int | None], input_shape: tuple[int, ...] | None
) -> FileGraph:
    """`declared` is the file's input shape, with None for each size left open.

    Its first axis is the batch, unless the file can only be read as taking one example.
    """
    if not declared:
        cause = "The model's input is a single number with no axis."
        raise InputError("wrong_input_shape", cause, WITH_THE_FILE_ALONE)
    if len(declared) == 1:
        return _read_unbatched(translate, declared, input_shape)
    if None in declared or declared[0] == 1:
        return _read_batched(translate, declared, input_shape)
    # No option may choose between two readings, so the shape is held against the one that works.
    try:
        reading, sizes = _read_batched(translate, declared, None), declared[1:]
    except InputError as refusal:
        try:
            reading, sizes = _read_unbatched(translate, declared, None), declared
        except InputError:
            raise refusal from None
    settled_shape(sizes, input_shape)
    return reading


def _read_unbatched(
    translate: Translate, declared: Sequence[int | None], input_shape: tuple[int, ...] | None
) -> FileGraph:
    def of_one_example(trace: Trace) -> Operand:
        batch = trace.input
        trace.input = varying(shaping.reshape(trace, batch, batch.shape[1:]))
        output = translate(trace)
        trace.input = batch
        if len(declared) > 1 and output.ndim > 1 and output.shape[0] > 1:
            cause = "The model's output has several rows."
            raise InputError("not_a_classifier", cause, WITH_THE_FILE_ALONE)
        return output

    reading = _read_batched(of_one_example, (1, *declared), input_shape)
    repairs = (_BATCH_ADDED, *(each for each in reading.repairs if each.code != "batch_freed"))
    return replace(reading, repairs=repairs)


def _read_batched(
    translate: Translate, declared: Sequence[int | None], input_shape: tuple[int, ...] | None
) -> FileGraph:
    batch, *sizes = declared
    shape = settled_shape(sizes, input_shape)
    require_within(batch or 1, MAX_BATCH, "examples in its batch")
    trace = Trace((batch or 1, *shape), batch or 1)
    steps = trace.steps
    trace, output = single_example(trace, varying(translate(trace)), batch_first=True)
    warnings = require_any_batch_alike(translate, trace, output) if batch is None else []
    if not trace.weights:
        raise InputError(
            "no_weights", "The model has no weights.", "Export it with its parameters included."
        )
    repairs = []
    if batch:
        message = f"The file fixes its batch size at {batch}. It now takes any number of inputs."
        repairs.append(Notice(code="batch_freed", message=message))
    if trace.repeated:
        message = (
            "The file holds one copy for each example of its batch in: "
            f"{listing(sorted(trace.repeated), 50)}."
            " Every input now uses the first copy."
        )
        repairs.append(Notice(code="repeated_weights", message=message))
    if any(map(_needs_float64, (n for step in steps for n in (*step.fixed, *step.results)))):
        message = "Constants in float64 were worked out in float64."
        repairs.append(Notice(code="doubles_folded", message=message))
    output, head = _logits(trace, output)
    if head != "none":
        message = f"The final {head} was removed, so that the output is logits."
        repairs.append(Notice(code=f"{head.removeprefix('log_')}_removed", message=message))
    if (count := math.prod(output.shape)) != max(output.shape, default=1):
        message = (
            f"The model's output for one input has shape {output.shape}, and a classifier's is one "
            "score for each class."
        )
        warnings.append(Notice(code="not_a_classifier", message=message))
        output = varying(shaping.reshape(trace, output, (1, count)))
    graph = replace(batched_graph(trace, output), head=head)
    return FileGraph(graph, tuple(repairs), trace.repeated, None not in sizes, tuple(warnings))


def _needs_float64(number: object) -> bool:
    if not isinstance(number, torch.Tensor) or number.dtype != torch.float64:
        return False
    return bool((number.float() != number).any())


def settled_shape(sizes: Sequence[int | None], given: tuple[int, ...] | None) -> tuple[int, ...]:
    shown = ",".join(str(size or "?") for size in sizes)
    if given is None:
        if None in sizes:
            raise InputError(
                "input_shape_needed",
                f"The file leaves its input's shape open: {shown}.",
                "Give `input_shape`, without the batch.",
            )
        return tuple(size for size in sizes if size is not None)
    if len(given) != len(sizes) or any(
        size not in (None, wanted) for size, wanted in zip(sizes, given, strict=True)
    ):
        raise InputError(
            "wrong_input_shape",
            f"`input_shape` is {','.join(map(str, given))}, but the file's input is {shown}.",
            "Leave `input_shape` out, or give the file's own without the batch.",
        )
    return given


def _logits(trace: Trace, output: Value) -> tuple[Value, Head]:
    """The value before a final softmax or sigmoid, and which operator that was."""
    classes = math.prod(output.shape)
    if classes != max(output.shape, default=1):
        return output, "none"
    last = output
    # With one axis longer than one, neither a reshape nor a permutation reorders the classes.
    while classes == max(last.shape, default=1) and (
        moved := trace.producer(last, "reshape") or trace.producer(last, "permute")
    ):
        last = trace.values[str(moved.inputs[0])]
    node = trace.nodes.get(last.name)
    head = _HEADS.get(node.op) if node else None
    if node and node.op == "log":
        node = trace.producer(trace.values[str(node.inputs[0])], "softmax")
    if node is None or head is None or classes != max(last.shape, default=1):
        return output, "none"
    if node.op != "sigmoid" and last.shape[node.attrs["dim"]] == 1:
        raise InputError(
            "not_a_classifier",
            f"The final {node.op} is not over the classes, so every output is the same.",
            "Export the model without it, or with it over the class axis.",
        )
    return trace.values[str(node.inputs[0])], head
