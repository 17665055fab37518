"""Text models as PyTorch's two exporters write them, beside ONNX Runtime and `transformers`."""

import operator
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from certmark.local_files import model_files
from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.hits import scores
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.onnx.onnx_text import text_inputs_of
from certmark_core.models.onnx.quantised_suspect import answers_of
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import write_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions
from support import hub_folders, published
from support.hub_folders import export_text, library_logits, text_folder

TEXTS = ["fine", "The film is DULL, cold and very poor!", "a warm story", "unheard-of films"]
STORED = np.array([text.encode() for text in TEXTS])


def read(path):
    return read_model(model_files(path), ModelOptions())


def exported(tmp_path, kind="distilbert", **how):
    text_folder(tmp_path / "source", kind)
    return export_text(tmp_path / "source", tmp_path / "onnx", **how)


def assert_read_as_its_source(folder, source):
    model = read(folder)
    x = inputs_for(model.graph, STORED)
    wanted = library_logits(source, TEXTS)
    torch.testing.assert_close(scores(model.graph, x), wanted, rtol=1e-4, atol=1e-5)
    opinion = SecondOpinion(model, model_files(folder), x)
    assert opinion.answers(x).equal(wanted.argmax(1))
    assert "ONNX Runtime" in opinion.basis.compared_with[0]
    assert not opinion.basis.departures
    return model, opinion, x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("distilbert", {"dynamo": False, "opset_version": 14}),
        ("bert", {"dynamo": True, "with_types": True}),
        ("roberta", {"dynamo": False}),
        ("bert", {"dynamo": False, "tokens": 16, "attention": "eager"}),
    ],
)
def test_an_export_gives_its_sources_logits_and_counts_its_weights(kind, how, tmp_path):
    model, opinion, x = assert_read_as_its_source(
        exported(tmp_path, kind, **how), tmp_path / "source"
    )

    opinion.require_same_weights(x)
    if "tokens" not in how:  # A fixed length lets the exporter fold the table of positions.
        assert model.info.dimension == read(tmp_path / "source").info.dimension


@pytest.mark.slow
def test_the_published_distilbert_as_onnx(tmp_path):
    source = published.distilbert()

    model, *_ = assert_read_as_its_source(export_text(source, tmp_path, dynamo=False), source)

    assert (model.info.input_shape, model.info.dimension) == ((512,), 66_955_010)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("text"), dynamo=False)


@pytest.mark.slow
def test_a_lone_file_takes_token_ids_and_asks_for_a_tokenizer_for_text(folder):
    graph = read(folder / "model.onnx").graph
    given = hub_folders.tokenizer()(TEXTS, padding=True, return_tensors="np")
    ids = np.where(given["attention_mask"], given["input_ids"], -1).astype(np.float32)

    found = scores(graph, inputs_for(graph, ids))

    wanted = library_logits(folder.parent / "source", TEXTS)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(InputError, match="its files have none"):
        inputs_for(graph, STORED)
    with pytest.raises(InputError, match=r"Row 0 .* outside the model's"):
        inputs_for(graph, ids + (ids > 0) * len(hub_folders.WORDS))


@pytest.mark.slow
def test_trained_weights_go_back_into_the_file_and_the_folder_keeps_its_tokenizer(folder, tmp_path):
    graph = read(folder).graph
    moved = replace(graph, weights={name: 1.1 * each for name, each in graph.weights.items()})

    files, options = write_model(model_files(folder), ModelOptions(), moved, tmp_path)

    assert [file.name for file in files] == [file.name for file in model_files(folder)]
    x = inputs_for(graph, STORED)
    opinion = SecondOpinion(read_model(files, options), files, x)
    assert opinion.answers(x).equal(scores(moved, x).argmax(1))


@pytest.mark.slow
def test_a_quantised_text_model_answers_as_its_runtime_does(folder, tmp_path):
    small = shutil.copytree(folder, tmp_path / "small")
    quantize_dynamic(folder / "model.onnx", small / "model.onnx")
    texts = hub_folders.reviews(40)[0]
    session, split = onnxruntime.InferenceSession(small / "model.onnx"), hub_folders.tokenizer()
    fed = (split([text], return_tensors="np", return_token_type_ids=False) for text in texts)
    wanted = [int(session.run(None, dict(each))[0].argmax()) for each in fed]
    data = Dataset(np.array([text.encode() for text in texts]), np.zeros(40, int), None)

    assert answers_of(model_files(small), ModelOptions(), data, tmp_path).classes == wanted


def small_model(
    tmp_path,
    body,
    inputs="int64[N,T] ids, int64[N,T] input_mask",
    opset=18,
    weighing="real = Cast<to = 1>(wide)",
):
    """`body` makes `rows`, by which a table of 12 rows is looked up, weighed and added up."""
    table = ", ".join(str(each) for each in np.random.default_rng(0).normal(size=24).round(3))
    text = f"""
        <ir_version: 9, opset_import: ["": {opset}]>
        model ({inputs}) => (float[N,2] y)
        <float[12,2] table = {{{table}}}, int64 two = {{2}}, int64 one = {{1}},
         int64[1] first = {{1}}, int64[1] last = {{2}}, int64 big = {{100000000}}> {{
            {body}
            found = Gather(table, rows)
            wide = Unsqueeze(input_mask, last)
            {weighing}
            kept = Mul(found, real)
            y = ReduceSum<keepdims = 0>(kept, first)
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("op", "python"),
    [
        ("Equal", operator.eq),
        ("Less", operator.lt),
        ("LessOrEqual", operator.le),
        ("Greater", operator.gt),
        ("GreaterOrEqual", operator.ge),
    ],
)
def test_comparisons_of_ids_pick_the_rows_that_python_picks(op, python, tmp_path):
    body = f"test = {op}(ids, two)  not = Not(test)  rows = Where(not, one, ids)"
    graph = read(small_model(tmp_path, body)).graph
    ids = np.array([[a, b, -1] for a, b in product(range(5), repeat=2)], np.float32)

    table = graph.weights["table"]
    wanted = [sum(table[int(n) if python(n, 2) else 1] for n in row[:2]) for row in ids]

    torch.testing.assert_close(scores(graph, inputs_for(graph, ids)), torch.stack(wanted))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("rows = Div(ids, two)", "Div with token ids"),
        ("huge = Mul(ids, big)  rows = Sub(huge, huge)", "Mul with integers that may not"),
        ("less = Sub(ids, big)  rows = Add(less, big)", "Sub with integers that may not"),
        ("rows = Pow(ids, two)", "Pow with whole numbers"),
        ("small = Cast<to = 2>(ids)  rows = Cast<to = 7>(small)", "Cast with the type uint8"),
        ("rows = ReduceMean(ids, first)", "ReduceMean with whole numbers"),
    ],
)
def test_what_integers_compute_otherwise_than_reals_is_refused(body, said, tmp_path):
    with pytest.raises(InputError, match=said):
        read(small_model(tmp_path, body))


def assert_runs_as_in_onnx_runtime(path, x):
    fed = {"ids": x.clamp(min=0).long().numpy(), "input_mask": (x >= 0).long().numpy()}
    (wanted,) = onnxruntime.InferenceSession(path).run(None, fed)
    graph = read(path).graph
    torch.testing.assert_close(scores(graph, inputs_for(graph, x.numpy())), torch.tensor(wanted))


def test_a_mask_that_was_cast_to_reals_may_be_divided(tmp_path):
    steps = "ones = Cast<to = 1>(wide)  count = ReduceSum(ones, first)  real = Div(ones, count)"
    path = small_model(tmp_path, "rows = Identity(ids)", weighing=steps)

    assert_runs_as_in_onnx_runtime(path, torch.tensor([[3.0, 4, 5, -1, -1, -1]]))


def attending(scores, use="real = Where(lost, zero, shares)"):
    """Each token weighs itself by a softmax over one score, which is -inf for padding."""
    return f"""
        zero = Constant<value = float {{0}}>()  low = Constant<value = float {{-inf}}>()
        kept_ = Cast<to = 9>(wide)  own = ReduceSum(found, last)  {scores}
        masked = Where(kept_, scores, low)  shares = Softmax(masked)  lost = IsNaN(shares)  {use}"""


def test_attention_may_guard_a_row_that_is_masked_throughout(tmp_path):
    path = small_model(tmp_path, "rows = Identity(ids)", weighing=attending("scores = Abs(own)"))

    assert_runs_as_in_onnx_runtime(path, torch.tensor([[3.0, 4, 5, -1, -1, -1]]))


def test_that_guard_hides_no_other_nan(tmp_path):
    scores_ = "size = Abs(own)  less = Neg(size)  root = Sqrt(less)  scores = Relu(root)"
    graph = read(small_model(tmp_path, "rows = Identity(ids)", weighing=attending(scores_))).graph

    assert scores(graph, torch.tensor([[3.0, 4, 5, 6, 7, 8]])).isnan().all()


@pytest.mark.parametrize(
    "steps",
    [
        "root = Sqrt(found)  some = Relu(root)  lost = IsNaN(some)  real = Cast<to = 1>(lost)",
        attending("scores = Abs(own)", "real = Cast<to = 1>(lost)"),
        attending("scores = Abs(own)", "real = Where(lost, zero, own)"),
    ],
)
def test_any_other_question_about_nan_is_refused(steps, tmp_path):
    with pytest.raises(InputError, match="IsNaN with"):
        read(small_model(tmp_path, "rows = Identity(ids)", weighing=steps))


def test_a_file_that_needs_longer_texts_is_told_to_fix_its_length(tmp_path):
    with pytest.raises(InputError, match=r"tried with 6 tokens.*fixed number of tokens"):
        read(
            small_model(
                tmp_path, "to = Constant<value = int64[2] {-1, 16}>()  rows = Reshape(ids, to)"
            )
        )


def test_a_file_whose_padding_or_batch_changes_its_answers_gets_no_certificate(tmp_path):
    body = """
        shape = Shape<end = 1>(ids)
        more = Sub(shape, one)
        some = Min(more, one)
        rows = Add(ids, some)"""
    path = small_model(tmp_path, body)
    model, x = read(path), torch.tensor([[1.0, 2, 3, 4, 5, 6]] * 3)

    with pytest.raises(InputError, match="does not run in ONNX Runtime"):
        SecondOpinion(model, model_files(path), x).answers(x)


def test_inputs_that_are_not_those_of_a_text_model_are_named(tmp_path):
    inputs = "int64[N,T] ids, int64[N,T] input_mask, int64[N,T] position_ids"

    with pytest.raises(InputError, match="inputs are ids, input_mask, position_ids"):
        read(small_model(tmp_path, "rows = Identity(ids)", inputs))


@pytest.mark.slow
def test_a_folder_that_is_set_up_for_regression_has_no_classes(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    hub_folders.edit(tmp_path / "config.json", problem_type="regression")

    with pytest.raises(InputError, match="set up for regression"):
        read(tmp_path)


@pytest.mark.slow
def test_a_fixed_length_with_padding_on_the_left_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    hub_folders.edit(tmp_path / "tokenizer_config.json", padding_side="left")
    small_model(tmp_path, "rows = Identity(ids)", "int64[N,8] ids, int64[N,8] input_mask")

    with pytest.raises(InputError, match="pads on the left"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("bool[N,T] src_key_padding_mask", "with 1 in the mask for a token"),
        ("int64[N,T] input_mask, int64[N,T] genre_type", "inputs are ids, input_mask, genre_type"),
        ("int64[N,T] global_attention_mask", "with 1 in the mask for a token"),
        ("float[N,T] inverted_attention_mask", "with 1 in the mask for a token"),
        ("int64[N,T] input_mask, int64[N,T] entity_type_ids", "inputs are ids, input_mask, entity"),
        ("uint8[N,T] input_mask", "could wrap round"),
    ],
)
def test_an_input_whose_meaning_is_not_settled_is_refused(more, said):
    graph = onnx.parser.parse_graph(f"g (int64[N,T] ids, {more}) => (y) {{ y = Identity(ids) }}")

    with pytest.raises(InputError, match=said):
        text_inputs_of(graph.input)


@pytest.mark.parametrize("name", ["attention_mask.1", "serving_default_input_mask:0"])
def test_an_exporters_prefix_or_number_does_not_hide_a_mask(name):
    text = f'g (int64[N,T] ids, int64[N,T] "{name}") => (y) {{ y = Identity(ids) }}'

    assert text_inputs_of(onnx.parser.parse_graph(text).input)["mask"].name == name
