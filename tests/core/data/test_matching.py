import numpy as np
import pytest

from certmark_core.data.layout import require_fit
from certmark_core.data.matching import matched
from certmark_core.schemas.errors import InputError
from core.data.data_files import codes, npz, read


def table(labels, header="a,b,c"):
    rows = (f"{n}.5,{n + 10},{n + 20},{label}" for n, label in enumerate(labels))
    return read({"t.csv": "\n".join([f"{header},label", *rows])})


def test_columns_are_found_by_name_and_a_spare_one_is_left_out():
    data = matched(table([0, 1], "Mean Radius,notes,Área"), ("área", "mean_radius"), None)

    assert data.x.tolist() == [[20, 0.5], [21, 1.5]]
    assert data.matching.columns == (2, 0)
    [notice] = require_fit(data, (2,), 2)
    assert (notice.code, "`notes`" in notice.message) == ("columns_matched", True)
    assert matched(data, ("área", "mean_radius"), None) is data


def test_case_counts_where_it_tells_two_columns_apart():
    assert matched(table([0], "m,M,c"), ("M", "m"), None).x.tolist() == [[10, 0.5]]


@pytest.mark.parametrize(
    ("header", "names", "said"),
    [
        ("a,b,c", ("a", "d", "e"), "takes `d`, `e`, which the data lacks.*has `b`, `c` besides"),
        ("a,b,a", ("a", "b"), "one column for each of `a`"),
        ("a,b,c", ("a", "A"), "one column for each of `a`, `A`"),
    ],
)
def test_columns_that_cannot_be_matched_are_named(header, names, said):
    with pytest.raises(InputError, match=said):
        matched(table([0], header), names, None)


def test_only_an_order_that_nothing_confirms_is_warned_of():
    names, array = ("a", "b", "c"), read({"a.npz": npz(x=np.ones((2, 3)), y=np.arange(2))})

    def warned(data, names):
        return codes(require_fit(matched(data, names, None), (3,), 2))

    assert warned(table([0, 1]), names) == set()
    assert warned(table([0, 1]), None) == warned(array, names) == {"feature_order"}


@pytest.mark.parametrize(
    ("labels", "classes", "numbers", "how"),
    [
        (["dog", "cat", "dog"], ("Dog", "bird", "CAT"), [0, 2, 0], "names"),
        (["benign", "malignant"], ("benign", "malignant"), [0, 1], None),
        (["neg", "pos"], ("LABEL_0", "LABEL_1"), [0, 1], None),
        (["cat", "doggy"], ("cat", "dog"), [0, 1], None),
        ([1, 0], ("NEGATIVE", "POSITIVE"), [1, 0], None),
        ([4, 2, 4], ("2", "4"), [1, 0, 1], "values"),
        ([1, 3], ("1", "2", "3"), [0, 2], "values"),
        ([0, 1], ("2", "4"), [0, 1], None),
        ([1, -1], ("-1", "1"), [1, 0], None),
        ([1, -1], ("1", "-1"), [0, 1], "names"),
        ([1, 0], ("-1", "1"), [1, 0], None),  # The two readings agree.
    ],
)
def test_labels_follow_the_models_names_where_they_correspond(labels, classes, numbers, how):
    data = matched(table(labels), None, classes)

    assert data.y.tolist() == numbers
    assert (data.matching and data.matching.labels) == how
    assert matched(data, None, classes).y.tolist() == numbers


def test_a_name_that_contradicts_the_sorted_order_is_not_passed_over():
    with pytest.raises(InputError, match="`kat`"):
        matched(table(["dog", "kat"]), None, ("cat", "dog"))


@pytest.mark.parametrize("classes", [("1", "0", "7"), ("1", "2", "3"), ("2", "other", "5")])
def test_a_label_that_names_one_class_and_counts_to_another_is_refused(classes):
    with pytest.raises(InputError, match="of that name or the output at that place"):
        matched(table([0, 1, 2]), None, classes)


@pytest.mark.parametrize(("classes", "said"), [(("no", "yes"), 1), (("LABEL_0", "LABEL_1"), 0)])
def test_numbers_that_stand_for_named_classes_are_warned_of(classes, said):
    notices = matched(table([0, 1]), None, classes).notices
    assert [each.code for each in notices] == ["class_order"] * said


def test_columns_that_are_numbered_out_of_order_need_the_models_names():
    def read_as(header, names):
        rows = read({"t.csv": f"{header},label\n0.5,10,20,0"}, header=True)
        require_fit(data := matched(rows, names, None), (3,), 2)
        return data.x.tolist()

    with pytest.raises(InputError, match="by their places or by their numbers"):
        read_as("1,0,2", None)
    assert read_as("1,0,2", ("0", "1", "2")) == [[10, 0.5, 20]]
    assert read_as("0,1,2", None) == read_as("900,800,700", None) == [[0.5, 10, 20]]
