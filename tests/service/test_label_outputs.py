"""An ONNX file's label is certified as its runtime gives it, whatever lies around the file."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from certmark import CertmarkError
from support.onnx_text import save_onnx

pytestmark = pytest.mark.slow

Y = np.arange(6) % 3
X = np.eye(3, dtype="f")[Y]
LOOKED_UP = """(int64[N] label) {
    s = MatMul(x, w) i = ArgMax<axis=1>(s)
    l = ai.onnx.ml.ArrayFeatureExtractor(names, i) label = Reshape(l, flat) }"""


def saved(path, graph, **tensors):
    head = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 1]> g (float[N,3] x) => '
    model = onnx.parser.parse_model(head + graph)
    for name, array in {"w": np.eye(3, dtype="f"), **tensors}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return onnxruntime.InferenceSession(path).run(None, {"x": X})[0]


@pytest.fixture
def data(embedded, tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("data") / "rows.npz", x=X, y=Y)
    return embedded.client.upload_dataset(path).id


def certified(client, path, data):
    ids = {"model": client.upload_model(path).id, "dataset": data}
    job = client.certify_inputs(**ids, epsilon=0.1)
    again = client.recheck(certificate=job.certificate, **ids)
    assert again.result.doubts == ()
    return job.result.certified_accuracy


@pytest.mark.parametrize("table", [[0, 1, 2], [1, 2, 0], [0, 2, 1]])
def test_a_folder_keeps_the_label_table_of_its_onnx_file(embedded, data, table, tmp_path):
    labels = saved(tmp_path / "model.onnx", LOOKED_UP, names=table, flat=[-1])
    (tmp_path / "config.json").write_text("{}")
    assert certified(embedded.client, tmp_path, data) == pytest.approx((labels == Y).mean())


def test_a_folder_that_names_the_labels_otherwise_is_refused(embedded, data, tmp_path):
    saved(tmp_path / "model.onnx", LOOKED_UP, names=[1, 2, 0], flat=[-1])
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    with pytest.raises(CertmarkError, match="both 1, 2, 0 and a, b, c"):
        certified(embedded.client, tmp_path, data)


def test_a_label_after_the_scores_must_be_theirs(embedded, data, tmp_path):
    graph = """(float[N,3] p, int64[N] label) {{
        s = MatMul(x, w) t = Neg(s) p = Softmax({}) label = ArgMax<axis=1, keepdims=0>(s) }}"""
    path = tmp_path / "model.onnx"
    assert (saved(path, graph.format("s")).argmax(1) == Y).all()
    assert certified(embedded.client, path, data) == 1
    assert (saved(path, graph.format("t")).argmax(1) != Y).all()
    with pytest.raises(CertmarkError, match="best class of its first output"):
        certified(embedded.client, path, data)
    saturated = graph.format("s").replace("Softmax", "Sigmoid")
    assert (saved(path, saturated, w=np.eye(3, dtype="f") + 40).argmax(1) == 0).all()
    with pytest.raises(CertmarkError, match="best class of its first output"):
        certified(embedded.client, path, data)


def test_a_near_tie_disproves_no_watermark(embedded, tmp_path):
    client, x, y = embedded.client, np.eye(4, dtype="f"), np.arange(4) % 2
    np.savez(tmp_path / "triggers.npz", x=x, y=y)
    w = [[2, 0], [0, 2], [14, 11.5], [11.5, 14]]
    path = save_onnx(tmp_path / "model.onnx", "z = MatMul(x, w) y = Sigmoid(z)", 4, 2, w=w)
    assert (onnxruntime.InferenceSession(path).run(None, {"x": x})[0].argmax(1) == y).all()
    job = client.certify_watermark(
        model=client.upload_model(path).id,
        triggers=client.upload_dataset(tmp_path / "triggers.npz").id,
        method="interval",
        require={"accuracy": 1, "radius": 1e-3},
    )
    page = embedded.http.get(f"/v1/certificates/{job.certificate}/report").text
    assert "The requirement was not proved" in page
