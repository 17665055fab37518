"""skl2onnx's default exports, held against the label that ONNX Runtime gives."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import linear_model, preprocessing
from sklearn.datasets import load_wine
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from certmark_core.claims.departures import departures_of
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.counted import require_counted
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import write_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = load_wine(return_X_y=True)
X = X.astype(np.float32)
TARGETS = {"numbers": Y, "two": 5 - 3 * (Y == 1), "words": np.array(["red", "dry", "old"])[Y]}
CLASSIFIERS = {
    "logistic": lambda: linear_model.LogisticRegression(),
    "svc": lambda: LinearSVC(random_state=0),
    "ridge": lambda: linear_model.RidgeClassifier(),
    "sgd": lambda: linear_model.SGDClassifier(random_state=0),
    "sgd-log": lambda: linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0),
    "mlp": lambda: MLPClassifier((6,), learning_rate_init=0.1, max_iter=9, random_state=0),
}
SCALERS = ["StandardScaler", "MinMaxScaler", "RobustScaler", "MaxAbsScaler"]
OPTIONS = ModelOptions(input_range="none")


def exported(kind, target="numbers", scaler="StandardScaler", dtype=np.float32, **options):
    last = CLASSIFIERS[kind]() if isinstance(kind, str) else kind
    pipeline = make_pipeline(getattr(preprocessing, scaler)(), last).fit(X, TARGETS[target])
    if kind == "svc":  # skl2onnx cannot export a pipeline that ends in one.
        pipeline = last.fit(X, TARGETS[target])
    return to_onnx(pipeline, X[:1].astype(dtype), options=options or None)


def saved(proto, folder):
    onnx.save(proto, folder / "m.onnx")
    return [NamedFile("m.onnx", folder / "m.onnx")]


def shipped(files, dtype=np.float32):
    labels = onnxruntime.InferenceSession(files[0].path).run(None, {"X": X.astype(dtype)})[0]
    return [str(each) for each in np.ravel(labels)]


def answers(files):
    model, x = read_model(files, OPTIONS), torch.from_numpy(X)
    opinion = SecondOpinion(model, files, x)
    assert opinion.basis.compared_with[0].startswith("ONNX Runtime")
    opinion.require_same_weights(x)
    names = model.info.class_names or "012"
    return model, [names[at] if at >= 0 else None for at in opinion.answers(x).tolist()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_every_answer_is_the_runtimes_label(tmp_path, kind, target):
    scaler = SCALERS[([*CLASSIFIERS].index(kind) + [*TARGETS].index(target)) % 4]
    files = saved(exported(kind, target, scaler), tmp_path)
    model, ours = answers(files)
    assert ours == shipped(files)
    wanted = {"numbers": None, "two": ("2", "5"), "words": ("dry", "old", "red")}
    assert model.info.class_names == wanted[target]
    rows = 3 if target != "two" else 1 if kind in ("sgd", "sgd-log", "mlp") else 2
    assert model.info.dimension == (14 * 6 + 7 * rows if kind == "mlp" else 14 * rows)
    require_counted(model.graph)
    assert not departures_of(model.info.model_dump())


@pytest.mark.parametrize("target", ["numbers", "two"])
@pytest.mark.parametrize("kind", ["logistic", "sgd-log", "mlp"])
def test_an_output_for_each_class_is_no_departure(tmp_path, kind, target):
    model = read_model(saved(exported(kind, target, zipmap="columns"), tmp_path), OPTIONS)
    assert not departures_of(model.info.model_dump())


@pytest.mark.parametrize("kind", ["logistic", "mlp"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_without_zipmap_and_in_double_precision(tmp_path, kind, dtype):
    files = saved(exported(kind, "two", dtype=dtype, zipmap=False), tmp_path)
    model, ours = answers(files)
    assert ours == shipped(files, dtype)
    assert ("precision_changed" in [r.code for r in model.info.repairs]) == (dtype == np.float64)


def test_coefficients_in_attributes_are_written_back(tmp_path):
    files = saved(exported("logistic"), tmp_path)
    graph = read_model(files, OPTIONS).graph
    turned = replace(graph, weights={n: each.roll(1, 0) for n, each in graph.weights.items()})
    (tmp_path / "out").mkdir()
    written, _ = write_model(files, OPTIONS, turned, tmp_path / "out")
    assert shipped(written) == [str((int(each) + 1) % 3) for each in shipped(files)]


def test_the_label_counts_where_the_probabilities_say_otherwise(tmp_path):
    proto = exported("mlp", zipmap=False)
    honest = shipped(saved(proto, tmp_path))
    choice = next(node for node in proto.graph.node if node.op_type == "ArgMax")
    proto.graph.node.append(helper.make_node("Neg", [choice.input[0]], ["worst"]))
    choice.input[0] = "worst"
    files = saved(proto, tmp_path)
    pairs = [pair for pair in zip(answers(files)[1], shipped(files), strict=True) if pair[0]]
    assert len(pairs) > 100
    assert all(ours == theirs for ours, theirs in pairs)
    assert shipped(files) != honest


def test_sigmoids_that_tie_give_no_answer(tmp_path):
    proto = exported("sgd-log")
    bias = next(each for each in proto.graph.initializer if each.name == "intercept")
    bias.CopyFrom(numpy_helper.from_array(np.full(3, 40, np.float32), bias.name))
    files = saved(proto, tmp_path)
    assert set(shipped(files)) == {"0"}
    assert set(answers(files)[1]) == {None}


@pytest.mark.parametrize("labels", [[4, 4, 7], [0, 1], [0, 1, 2, 3]])
def test_labels_that_are_not_one_for_each_class_are_refused(tmp_path, labels):
    proto = exported("mlp", zipmap=False)
    table = next(each for each in proto.graph.initializer if each.name == "classes")
    table.CopyFrom(numpy_helper.from_array(np.array(labels, np.int32), table.name))
    with pytest.raises(InputError, match="label"):
        read_model(saved(proto, tmp_path), OPTIONS)


@pytest.mark.parametrize(("last", "what"), [(DecisionTreeClassifier(), "trees"), (SVC(), "vector")])
def test_other_kinds_of_model_hear_what_they_are(tmp_path, last, what):
    with pytest.raises(InputError, match=f"{what}.*No other export"):
        read_model(saved(exported(last), tmp_path), OPTIONS)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (OneVsRestClassifier(linear_model.LogisticRegression()), "OneVsRestClassifier"),
        (make_pipeline(preprocessing.Binarizer(), linear_model.LogisticRegression()), "Binarizer"),
    ],
)
def test_a_linear_model_that_is_refused_is_offered_no_fingerprint(tmp_path, model, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_model(saved(to_onnx(model.fit(X, Y), X[:1]), tmp_path), OPTIONS)
    assert "fingerprint" not in str(error.value)


def test_an_export_from_a_data_frame_is_told_to_come_from_an_array(tmp_path):
    frame = load_wine(as_frame=True).data.astype("float32")
    pipeline = make_pipeline(preprocessing.StandardScaler(), CLASSIFIERS["logistic"]())
    with pytest.raises(InputError, match="from an array"):
        read_model(saved(to_onnx(pipeline.fit(frame, Y), frame[:1]), tmp_path), OPTIONS)


@pytest.mark.parametrize("mean", [None, (1.0,)])
def test_a_second_scaler_is_warned_of(tmp_path, mean):
    options = ModelOptions(input_range="none", mean=mean)
    warnings = read_model(saved(exported("logistic"), tmp_path), options).info.warnings
    assert ("normalised_twice" in {each.code for each in warnings}) == bool(mean)
