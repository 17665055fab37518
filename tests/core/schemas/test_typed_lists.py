import pytest
from pydantic import ValidationError

from certmark_core.schemas.models import ModelOptions


@pytest.mark.parametrize(
    "typed",
    ["0.5,2", "(0.5, 2)", "[0.5, 2]", "0.5; 2", " 0.5 2\n", "0.5,2,", ["0.5", "2"], [0.5, 2]],
)
def test_numbers_may_be_typed_in_many_ways(typed):
    assert ModelOptions(mean=typed).mean == (0.5, 2.0)


@pytest.mark.parametrize("typed", ["3,32,32", "3x32x32", "3 × 32 × 32", "(3, 32, 32)"])
def test_a_shape_may_use_a_times_sign(typed):
    assert ModelOptions(input_shape=typed).input_shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("None", "none"), (["none"], "none"), ("-1,1", (-1, 1)), ("0,1,5,5", (0, 1, 5, 5))],
)
def test_a_range_is_pairs_or_none(typed, meant):
    assert ModelOptions(input_range=typed).input_range == meant


@pytest.mark.parametrize(
    ("field", "typed"),
    [
        ("mean", "0,5; 0,4"),
        ("mean", "nan"),
        ("mean", ""),
        ("std", "0"),
        ("input_shape", "3,0,32"),
        ("input_shape", "-1,3,32,32"),
        ("input_shape", "2.5"),
        ("input_range", "1,0"),
        ("input_range", "0,1,2"),
        ("input_range", "0,inf"),
        ("input_range", "nan,1"),
        ("input_range", "low,high"),
    ],
)
def test_what_could_be_misread_is_refused(field, typed):
    with pytest.raises(ValidationError, match=field):
        ModelOptions(**{field: typed})


def test_options_survive_json():
    options = ModelOptions(architecture=" CNN ", mean="0.1", input_range="none")

    assert ModelOptions.model_validate_json(options.model_dump_json()) == options
    assert options.architecture == "cnn"
