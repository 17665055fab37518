"""What the runtime is and is not given to run, when a suspect is quantised."""

import numpy as np
import pytest
from onnx import helper

from certmark.local_files import model_files
from certmark_core.claims.ownership.reading_price import prices
from certmark_core.data.read_dataset import read_dataset
from certmark_core.models.onnx import runtime_process
from certmark_core.models.onnx.quantised_suspect import answers_of
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.hub_folders import edit, export_text, text_folder, write_reviews

# In a batch with the last row, the others all round to zero.
ROWS = [[0.1, 0.3, 0.2, 0], [0.4, 0.1, 0.2, 0], [0.5, 0.5, 0, 0], [0, 0, 900, 1]]
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) "


@pytest.fixture
def answered(upload, tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array(ROWS, "f"), y=np.arange(4))
    data = read_dataset([NamedFile("t.npz", tmp_path / "t.npz")], DatasetOptions())

    def answered(body, x="float[N,4]", output=None, **more):
        main, others = upload(DYNAMIC + body, x, **more)
        return answers_of([main, *others], ModelOptions(output=output), data, tmp_path)

    return answered


@pytest.mark.parametrize("x", ["float[N,4]", "float[3,4]", "float[4]"])
def test_each_input_is_run_alone_and_a_tie_is_no_answer(answered, x):
    assert answered("y = Identity(d)", x).classes == [1, 0, None, 2]


def test_a_single_output_is_cut_where_its_range_says_unless_an_option_is_paid_for(answered):
    second = {"w": np.eye(4, dtype="f")[:, :1], "b": np.array([0.3], "f")}
    found = answered("m = MatMul(d, w) l = Sub(m, b) y = Sigmoid(l)", external="w.bin", **second)
    assert found.classes == [0, 1, 1, 0]
    stated = answered("m = MatMul(d, w) y = Sub(m, b)", output="probability", **second)
    assert stated.classes == [0, 0, 0, 0]
    said = [repair["code"] for repair in stated.read_as["repairs"]]
    assert said[-2:] == ["output_stated", "output_overridden"]
    assert prices(stated.read_as, {"output": "probability"}, (4,))["output"] == np.log10(64)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("r = RandomNormalLike(d) y = Add(d, r)", "other answers each time"),
        ("y = Dropout(d, half, yes)", "other answers each time"),
        ("y = com.microsoft.EPContext(d)", "custom operator: com.microsoft.EPContext"),
        ("y = my.Relu(d)", "custom operator: my.Relu"),
        (
            "y = If<then_branch = a () => (u) { u = Relu(d) },"
            " else_branch = b () => (v) { v = Neg(d) }>(yes)",
            "custom operator: If",
        ),
    ],
)
def test_what_is_random_or_not_the_runtimes_own_is_not_run(answered, body, why):
    def declare(model):
        model.opset_import.extend(helper.make_opsetid(each, 1) for each in ("my", "com.microsoft"))

    with pytest.raises(InputError, match=why):
        answered(body, edit=declare, half=np.float32(0.5), yes=np.array(True))


@pytest.mark.parametrize(
    ("limit", "value", "why"), [("MOST_BYTES", 2**27, "memory"), ("MOST_SECONDS", 0.01, "seconds")]
)
def test_a_costly_file_is_ended_at_the_limit(answered, monkeypatch, limit, value, why):
    monkeypatch.setattr(runtime_process, limit, value)
    body = "e = Expand(d, wide) t = Tanh(e) y = ReduceMean(t, first)"
    with pytest.raises(InputError, match=why):
        answered(body, wide=np.array([2**24, 4]), first=np.array([0]))


@pytest.mark.slow
def test_a_text_suspect_gets_no_trigger_cut_short(tmp_path):
    text_folder(tmp_path / "source")
    folder = export_text(tmp_path / "source", tmp_path / "onnx", dynamo=False)
    data = read_dataset(model_files(write_reviews(tmp_path / "t.csv", 8)), DatasetOptions())
    assert len(answers_of(model_files(folder), ModelOptions(), data, tmp_path).classes) == 8

    edit(folder / "tokenizer_config.json", model_max_length=5)
    with pytest.raises(InputError, match="only in part"):
        answers_of(model_files(folder), ModelOptions(), data, tmp_path)
