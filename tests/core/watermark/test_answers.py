import pytest

from certmark_core.schemas.errors import InputError
from certmark_core.schemas.ownership import Prediction
from certmark_core.watermark.answers import from_predictions


def read(pairs, names=None):
    return from_predictions([Prediction(id=i, label=v) for i, v in pairs], 3, 4, names)


def test_answers_are_put_in_the_triggers_order_however_they_are_spelt():
    pairs = [("images/2.PNG", "Cat"), (0, None), ("001", "3.0")]
    assert read(pairs, ("ant", "bee", "cat", "dog")) == [None, 3, 2]


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ([(0, 1), (2, 1)], "no row among the answers: 1"),
        ([(0, 1), (1, 1), (2, 1), ("1.png", 2)], "more than one answer: 1"),
        ([(1, 1), (2, 1), (3, 1)], "id 3, which is none of the 3"),
        ([(0, 1), (1, 4), (2, 1)], "answer 4, which is not a class"),
        ([(0, 1), (1, -1), (2, 1)], "answer -1, which is not a class"),
    ],
)
def test_a_faulty_list_is_refused_with_its_cause(pairs, cause):
    with pytest.raises(InputError, match=cause):
        read(pairs)


def test_a_word_for_no_answer_is_a_class_where_one_has_that_name():
    pairs = [(0, "none"), (1, "N/A"), (2, "crack")]
    assert read(pairs, ("crack", "none", "rust", "dent")) == [1, None, 0]


def test_a_name_that_is_another_classs_number_is_not_guessed():
    names = ("1", "2", "3", "4")
    assert read([(0, 1), (1, "4"), (2, "0")], names) == [1, 3, 0]
    with pytest.raises(InputError, match="could mean any of the classes 0, 1"):
        read([(0, "1"), (1, 1), (2, 1)], names)


@pytest.mark.parametrize("spelt", [str, int])
def test_one_answer_that_can_only_be_a_name_or_a_number_decides_for_all(spelt):
    names = ("1", "2", "3", "4")
    assert read([(0, spelt(1)), (1, spelt(4)), (2, "n/a")], names) == [0, 3, None]
    assert read([(0, spelt(1)), (1, spelt(0)), (2, None)], names) == [1, 0, None]


def test_an_accent_matches_whether_or_not_it_is_stored_apart():
    pairs = [(0, "caf\u00e9"), (1, "CAFE\u0301"), (2, "cafe")]
    assert read(pairs, ("cafe", "cafe\u0301", "tea", "milk")) == [1, 1, 0]


def test_a_thousands_mark_is_not_guessed_where_both_readings_are_classes():
    answers = [Prediction(id=0, label="1.000")]
    assert from_predictions(answers, 1, 1000, None) == [1]
    with pytest.raises(InputError, match="could mean any of the classes 1, 1000"):
        from_predictions(answers, 1, 1001, None)
