"""Build a text model's graph, with its nodes for each of several numbers of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from certmark_core.data.tokens import MAX_VOCABULARY, Tokens
from certmark_core.graph.file_graph import FileGraph, read_graph
from certmark_core.graph.graph import Graph
from certmark_core.graph.open_batch import Translate
from certmark_core.graph.refusals import require_within
from certmark_core.graph.survey import Survey
from certmark_core.schemas.errors import InputError

# The first is the length of a trigger, which is then run with no padding.
LENGTHS = (6, 16, 24, 32, 48, 64, 128, 256, 512)
FIX_THE_LENGTH = (
    "If the model needs more tokens, or its mask does not hide all padding, export it with the "
    "fixed number of tokens that it is served with."
)


@dataclass(frozen=True)
class TextSettings:
    """What a folder says of its text model: the `most` tokens, the padding and the tokenizer."""

    most: int = LENGTHS[-1]
    pad: int = 0
    tokenizer: str | None = None

    @property
    def lengths(self) -> list[int]:
        most = min(self.most, LENGTHS[-1])
        return [*(length for length in LENGTHS if length < most), most]


def read_text_graph(
    translate: Translate, declared: Sequence[int | None], text: TextSettings, *, has_mask: bool
) -> FileGraph:
    """As `read_graph`, for a file that takes (batch, tokens). An open batch is read at size one."""
    batch, tokens = declared
    if not (tokens or has_mask):
        raise InputError(
            "unsupported_input",
            "The model takes any number of tokens and no attention mask, so its answers would "
            "depend on how a text is padded.",
            "Give a model that takes `attention_mask`, or a fixed number of tokens.",
        )
    readings = []

    def at_length(length: int) -> Graph:
        readings.append(read_graph(translate, [batch or 1, length], None))
        return readings[-1].graph

    try:
        graph = text_graph(at_length, text, [tokens] if tokens else text.lengths)
    except InputError as error:
        if tokens or error.code != "damaged_model":
            raise
        cause = f"The file leaves its length open, and was tried with {text.lengths[0]} tokens."
        raise InputError(error.code, f"{cause} {error.cause}", FIX_THE_LENGTH) from error
    assert graph.tokens is not None
    graph = replace(graph, tokens=replace(graph.tokens, is_fixed=bool(tokens)))
    repairs = [each for each in readings[0].repairs if batch or each.code != "batch_freed"]
    return replace(readings[0], graph=graph, repairs=tuple(repairs))


def text_graph(at_length: Callable[[int], Graph], text: TextSettings, lengths: list[int]) -> Graph:
    """`at_length` translates the model. It may refuse lengths past its table of positions."""
    graphs = {lengths[0]: at_length(lengths[0])}
    for length in lengths[1:]:
        try:
            graphs[length] = at_length(length)
        except InputError:
            break
    own = {length: _with_own_constants(graph, length) for length, graph in graphs.items()}
    return replace(
        own[max(own)],
        constants={name: each for graph in own.values() for name, each in graph.constants.items()},
        tokens=Tokens(_vocabulary(graphs[lengths[0]]), text.pad, text.tokenizer),
        lengths={length: graph.nodes for length, graph in own.items()},
    )


def _with_own_constants(graph: Graph, length: int) -> Graph:
    names: dict[str | None, str] = {name: f"{name}@{length}" for name in graph.constants}
    return replace(
        graph,
        nodes=tuple(
            replace(node, inputs=tuple(names.get(name, name) for name in node.inputs))
            for node in graph.nodes
        ),
        constants={names[name]: each for name, each in graph.constants.items()},
    )


def _vocabulary(graph: Graph) -> int:
    rows = Survey.of(graph, torch.zeros(1, *graph.input_shape)).shapes[token_table(graph)][0]
    require_within(rows, MAX_VOCABULARY, "tokens in its vocabulary")
    return rows


def token_table(graph: Graph) -> str:
    """The name of the first table that is looked up by the ids themselves."""
    counted: set[str | None] = set()
    for node in graph.nodes:
        if node.op == "cumsum" or not counted.isdisjoint(node.inputs):
            counted.add(node.name)
        elif node.op == "embedding":
            return str(node.inputs[1])
    raise InputError(
        "unsupported_input",
        "The model takes whole numbers, but does not look them up in a table of embeddings.",
        "Give a model that takes either token ids or floating-point numbers.",
    )
