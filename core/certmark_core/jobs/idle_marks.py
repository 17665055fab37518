"""Whether a fingerprint's figures rest on marked numbers that the model never reads.

Anyone can set those to zero, with no key and at no cost. So the figures are taken again
without them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.claims.fingerprint.certificate import verdict_of
from certmark_core.claims.fingerprint.figures import Figures
from certmark_core.data.messages import listing, shape_text
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.scoring import sums_of
from certmark_core.fingerprint.views.vectors import under_first_names
from certmark_core.graph.graph import Graph
from certmark_core.graph.paths import read_elements
from certmark_core.jobs.protocol import Inputs
from certmark_core.models.model import Model
from certmark_core.models.read_model import read_model
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.fingerprint import CertifyFingerprint
from certmark_core.schemas.folders import is_bare, is_folder
from certmark_core.schemas.issued import FingerprintCommitment, Issued
from certmark_core.schemas.models import ModelOptions

# Idle numbers go unmentioned if the others make up this share of the radius and of the count.
_MOSTLY = 0.9
_TABLE = re.compile(r"emb|\bw[tp]e\b", re.IGNORECASE)


def graph_of(inputs: Inputs, opened: TensorFiles) -> tuple[Model | None, list[Notice]]:
    """The job's model. A file that holds a graph is read as one, even if it came as tensors alone.

    No option has a say in that reading, since no policy compares the options of bare tensors.
    Where it fails, a warning says what is left unchecked.
    """
    files, options = inputs.model_source("model")
    if not is_bare(files, options):
        return inputs.model("model"), []
    if opened.format not in ("onnx", "pt2"):
        return None, []
    cause = "It is part of a folder."
    try:
        if not is_folder(file.name for file in files):
            model = read_model(files, ModelOptions(), as_classifier=False)
            if model.info.fixes_input_shape or model.graph.tokens:
                return model, []
            cause = "Its sizes are open: give its `input_shape`, and no `architecture`."
    except InputError as error:
        cause = error.cause
    message = (
        "Nothing shows that the file's graph uses the marked numbers, since it was not read. "
        f"{cause}"
    )
    return None, [Notice(code="graph_unread", message=message)]


def require_mark_in_use(
    spec: CertifyFingerprint,
    issued: Issued,
    figures: Figures,
    model: Model | None,
    stored: Mapping[str, StoredTensor],
) -> tuple[int, list[Notice]]:
    """Refuse a detection or a pass that needs idle numbers, and warn if they swell a figure.

    The count is of the marked numbers that are known to be idle.

    For a text model, or tensors with no `model`, it is not known which rows of a table are read.
    There, a detection or a pass that needs the tables gets a warning.
    """
    made = issued.commitment
    graph = None if model is None or model.graph.tokens else model.graph
    tensors, idle = dict(under_first_names(stored, made.tied)), {}
    firsts = {} if model is None else _marked_in(model.graph, made, tensors)
    absent = set() if model is None else made.tensors.keys() & tensors.keys() - {*firsts.values()}
    read = _outside_tables(made) if graph is None else _read_of_marked(graph, made, firsts)
    read |= dict.fromkeys(sorted(absent), torch.tensor(False))
    for name, is_read in read.items():
        if name in tensors and tensors[name].shape == made.tensors[name] and not is_read.all():
            tensors[name] = StoredTensor.of(tensors[name].whole() * is_read, tensors[name].file)
            idle[name] = int((~is_read.expand(made.tensors[name])).sum())
    if not idle:
        return 0, []
    sums = sums_of(tensors, made.tensors, Key.of(issued.opening))
    rest = Figures.of(sums, issued.serial, spec.significance, spec.norm)
    verdicts = [verdict_of(spec.require, f.radius, f.relative_radius) for f in (figures, rest)]
    is_needed = rest.score < figures.threshold <= figures.score or verdicts == ["pass", "fail"]
    where = "lie in tables of embeddings, of which some rows may never be read"
    if absent and graph is None:
        where = f"are not in the graph, or {where}"
    elif graph is not None:
        where = f"have no path to the output for inputs of shape {shape_text(graph.input_shape)}"
    message = (
        f"{sum(idle.values()):,} marked numbers {where}: see {listing(idle, 4)}. With them at "
        f"zero, the radius is {rest.radius:.3g} in place of {figures.radius:.3g}, and the score is "
        f"{rest.score:.3g} where {rest.threshold:.3g} is needed."
    )
    if is_needed and model and (graph or absent):
        remedy = "Raise `strength`, or cut them out of the model, and fingerprint it again."
        if graph and not model.info.fixes_input_shape:
            remedy += " If larger inputs read them, give that `input_shape` instead."
        if absent and model.info.format == "pt2":
            remedy += " If one is a plain attribute that is read, make it a parameter instead."
        raise InputError("idle_weights", message, remedy)
    known = sum(count for name, count in idle.items() if graph or name in absent)
    marked = sum(map(math.prod, made.tensors.values()))
    is_swollen = known > 0 and (
        rest.radius < _MOSTLY * figures.radius or marked - known < _MOSTLY * marked
    )
    return known, [Notice(code="idle_weights", message=message)] * (is_needed or is_swollen)


def _marked_in(
    graph: Graph, made: FingerprintCommitment, stored: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """The first name of each marked tensor that a node reads, by its name in the graph.

    Equal tensors count as one, and a graph holds a plain attribute as a constant with no name.
    """
    firsts, found = {name: name for name in made.tensors} | dict(made.tied), {}
    for name in graph.tensors.keys() & {name for node in graph.nodes for name in node.inputs}:
        tensor = graph.tensors[name]
        # A name proves nothing: what was tied in the original may hold other numbers now.
        likely = (each for each in (firsts.get(name), *made.tensors) if each and each in stored)
        if first := next((each for each in likely if _is_same(stored[each], tensor)), None):
            found[name] = first
    return found


def _is_same(stored: StoredTensor, tensor: Tensor) -> bool:
    """A graph may hold a matrix transposed."""
    forms = (tensor, tensor.T) if tensor.ndim == 2 else (tensor,)
    return any(f.shape == stored.shape and f.float().equal(stored.whole().float()) for f in forms)


def _outside_tables(made: FingerprintCommitment) -> dict[str, Tensor]:
    """False for each table of embeddings, by its name, if those hold most of the marked numbers."""
    tables = {made.tied.get(n, n) for n in (*made.tensors, *made.tied) if _TABLE.search(n)}
    sizes = {name: math.prod(shape) for name, shape in made.tensors.items()}
    is_most = 2 * sum(sizes[name] for name in tables) > sum(sizes.values())
    return dict.fromkeys(sorted(tables) if is_most else (), torch.tensor(False))


def _read_of_marked(
    graph: Graph, made: FingerprintCommitment, firsts: Mapping[str, str]
) -> dict[str, Tensor]:
    """By a marked tensor's first name, its elements that are read under any of its names."""
    # Buffers can be marked too. Unmarked weights, such as a pruning mask, keep their zeros.
    marked = {name: graph.tensors[name] for name in sorted(firsts)}
    others = {name: each for name, each in graph.tensors.items() if name not in firsts}
    found = read_elements(replace(graph, weights=marked, buffers=others, constants={}))
    read: dict[str, Tensor] = {}
    for name, is_read in found.items():
        first = firsts[name]
        # Under another name it may be laid out otherwise, and counts only if all of it is read.
        is_own = first == made.tied.get(name, name) and is_read.shape == made.tensors[first]
        read[first] = (is_read if is_own else is_read.all()) | read.get(first, False)
    return read
