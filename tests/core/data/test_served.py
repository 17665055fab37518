"""Replies as serving systems write them."""

import json

import numpy as np
import pytest

from certmark_core.claims.transcripts import classes_in
from certmark_core.data import served
from certmark_core.jobs.querying import require_classes
from certmark_core.schemas.errors import InputError


def classes(reply, names=("cat", "dog"), count=2):
    text = reply if isinstance(reply, str) else json.dumps(reply)
    outputs = served.outputs_in(text.encode(), 2, names, is_mlflow="outputs" not in reply)
    require_classes(outputs, count)
    return classes_in(outputs)


def tensor(shape, data):
    return {"name": "any", "datatype": "FP32", "shape": shape, "data": data}


@pytest.mark.parametrize(
    "reply",
    [
        {"predictions": [[-1, 2.5], [0.3, 0]]},
        {"predictions": {"scores": [[0.1, 0.9], [0.8, 0.2]]}},
        {"predictions": {"label": [0, 0], "probabilities": [[0.1, 0.9], [0.8, 0.2]]}},
        {"predictions": [1, 0]},
        {"predictions": [True, False]},
        {"predictions": ["Dog", "cat"]},
        {"predictions": [{"label": "LABEL_1", "score": 0.6}, {"label": "LABEL_0", "score": 0.9}]},
        {"predictions": [{"0": 0.1, "1": 0.9}, {"0": 0.8, "1": 0.2}]},
        {"predictions": [{"dog": 0.9, "cat": 0.1}, {"cat": 0.8, "dog": 0.2}]},
        {"predictions": [{"prediction": 1}, {"prediction": 0}]},
        {"predictions": [[0.6], [0.4]]},
        {"predictions": [0.2, -3.0]},
        {"outputs": [tensor([2, 2], [0.1, 0.9, 0.8, 0.2])]},
        {"outputs": [tensor([2, 2], [[0.1, 0.9], [0.8, 0.2]])]},
        {"outputs": [tensor([2, 1], [1, 0])]},
        {"outputs": [tensor([2], ["dog", "cat"])]},
    ],
    ids=str,
)
def test_each_form_of_the_same_answers_gives_the_same_classes(reply):
    assert classes(reply) == [1, 0]


def test_a_label_is_a_name_before_it_is_a_number():
    assert classes({"predictions": [1, 3]}, names=("1", "2", "3"), count=3) == [0, 2]


def test_a_tie_is_no_class():
    assert classes({"predictions": [[1, 1], [2, 1]]}) == [None, 0]


@pytest.mark.parametrize(
    "reply",
    [
        "<html>secret</html>",
        "[" * 100_000,
        '{"predictions": [[NaN, 1], [0, 1]]}',
        '{"predictions": [[1e999, 1], [0, 1]]}',
        {"predictions": []},
        {"predictions": [1]},
        {"predictions": [1, 0, 1]},
        {"predictions": [None, 1]},
        {"predictions": [-1, 1]},
        {"predictions": [[], []]},
        {"predictions": ["secret", "cat"]},
        {"predictions": [[0, 1], [0, 1, 2]]},
        {"predictions": [[0, 1], 1]},
        {"predictions": [[[0, 1], [0, 1]], [[0, 1], [0, 1]]]},
        {"predictions": [{"secret": 1, "confidence": 0.9}] * 2},
        {"predictions": [{"cat": 0.1, "0": 0.9}] * 2},
        {"outputs": []},
        {"outputs": [tensor([2, 2], [1, 2, 3])]},
        {"outputs": [tensor([0], [])]},
    ],
    ids=lambda reply: str(reply)[:40],
)
def test_nonsense_is_an_error_that_quotes_none_of_it(reply):
    with pytest.raises(InputError, match="cannot be used") as refusal:
        classes(reply)
    assert "secret" not in str(refusal.value)


def test_scores_for_too_few_classes_are_no_misses():
    with pytest.raises(InputError, match="2 classes apart, and there are 10"):
        classes({"predictions": [[0, 1], [1, 0]]}, count=10)


def test_texts_are_sent_as_text():
    texts = np.array(["déjà vu".encode(), b'"two"'])
    assert json.loads(served.request_body(texts, None)) == {"inputs": ["déjà vu", '"two"']}
    described = served.ServedInput(name="text", datatype="BYTES", shape=(-1, 1))
    [sent] = json.loads(served.request_body(texts, described))["inputs"]
    assert (sent["shape"], sent["data"]) == ([2, 1], ["déjà vu", '"two"'])


def test_among_many_classes_a_whole_real_number_is_a_class():
    reply = b'{"predictions": [3.0, 0.0]}'
    found = served.outputs_in(reply, 2, (), is_mlflow=True, has_many_classes=True)
    assert classes_in(found) == [3, 0]
