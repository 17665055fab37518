"""The onnx package's own node test cases, for every operator that we accept."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.defs import onnx_opset_version

from certmark_core.graph.batching import batched_nodes
from certmark_core.graph.file_graph import EVALUATION_MODE
from certmark_core.graph.graph import Graph
from certmark_core.graph.independence import single_example
from certmark_core.graph.interpreter import logits
from certmark_core.graph.refusals import refusing
from certmark_core.graph.trace import Trace, Value
from certmark_core.models.onnx.protobuf import load, stored_tensors
from certmark_core.models.onnx.tensor_roles import Role, assign_roles
from certmark_core.models.onnx.translate import OPSETS, TRANSLATIONS, Scope, needed_nodes
from certmark_core.schemas.errors import InputError

CONSTANTS_ONLY = {
    "Equal",
    "Less",
    "Greater",
    "Not",
    "Where",
    "Floor",
    "Ceil",
    "Mod",
    "Range",
    "ScatterND",
}
IMAGES_FIRST = {"Conv", "ConvTranspose", "Resize", "Upsample", "MaxPool", "AveragePool"} | {
    f"{kind}Normalization" for kind in ("Batch", "Instance", "Group")
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in every:
        inputs = case.data_sets[0][0] if case.data_sets else [None]
        tensors_only = all(isinstance(x, np.ndarray | np.generic | TensorProto) for x in inputs)
        if len(case.model.graph.node) == 1 and tensors_only and "_expanded" not in case.name:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def as_proto(given):
    return given if isinstance(given, TensorProto) else numpy_helper.from_array(np.asarray(given))


def outputs_of(case, op_type):
    """Run the case as a model would be: its first operand is the input, in a batch of ours."""
    graph = case.model.graph
    protos = dict(
        zip([x.name for x in graph.input], map(as_proto, case.data_sets[0][0]), strict=True)
    )
    with refusing(op_type):
        tensors = {name: load(each) for name, each in (protos | stored_tensors(graph)).items()}
        name = graph.input[0].name if graph.input else None
        varies = name and tensors[name].is_floating_point() and op_type not in CONSTANTS_ONLY
        x = tensors.pop(name) if varies else torch.zeros(1)
        batch = len(x) if op_type in IMAGES_FIRST else 1
        nodes = needed_nodes(case.model)
        roles = assign_roles(graph, nodes, tensors, name, input_size=2**26)
        if not varies:
            roles = dict.fromkeys(roles, Role.SETTING)
        scope = Scope(Trace(x.shape, batch), tensors, roles)
        if varies:
            scope.define(name, scope.trace.input)
        scope.run(nodes, case.model.opset_import[0].version)
        if EVALUATION_MODE in scope.repairs:
            raise InputError("unsupported_operator", op_type, "Reported as a repair.")
        results = [scope.get(graph.output[0].name)]
        if op_type == "Split":
            results = [scope.get(each.name) for each in graph.output]
        return [evaluate(scope.trace, result, x) for result in results]


def evaluate(trace, result, x):
    if not isinstance(result, Value):
        return result
    single, output = single_example(trace, result)
    shape = single.input.shape
    nodes = batched_nodes(single, output, shape, output.shape)
    graph = Graph(tuple(nodes), shape, 0, single.weights, single.buffers, single.constants)
    examples = x.reshape(trace.batch, *shape)
    both = logits(graph, torch.cat([examples, examples + 1]))
    return both[: trace.batch].reshape(result.shape)


@pytest.mark.parametrize("op_type", ["Constant", *sorted(TRANSLATIONS)])
def test_each_case_passes_or_is_refused_by_name(cases, op_type, record_property):
    passed, refusals = 0, {}
    for case in cases[op_type]:
        try:
            outputs = outputs_of(case, op_type)
        except InputError as error:
            refusals[case.name] = error
            continue
        for output, given in zip(outputs, case.data_sets[0][1], strict=False):
            expected = numpy_helper.to_array(as_proto(given))
            # We compute in float32 whatever the file's type, so a narrower one rounds apart.
            rtol = {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, case.rtol)
            assert output.shape == expected.shape, case.name
            np.testing.assert_allclose(
                output.double(), expected.astype(float), rtol, atol=1e-5, err_msg=case.name
            )
        passed += 1
    record_property("cases", f"{passed} passed, {len(refusals)} refused")

    assert passed or op_type == "IsNaN", refusals  # Only a text model may hold that one.
    for name, error in refusals.items():
        assert error.code in ("unsupported_operator", "non_finite_weights"), (name, error)
        assert op_type in str(error) or error.code == "non_finite_weights", (name, error)


def test_the_cases_reach_the_newest_opset_that_we_accept():
    assert OPSETS[-1] <= onnx_opset_version()
