import pytest

from certmark.cli.output import figure


@pytest.mark.parametrize(
    ("value", "shown"), [(0.6869, "0.686"), (0.3, "0.3"), (1.19999e-5, "1.19e-05"), (0, "0")]
)
def test_a_radius_is_never_shown_larger_than_it_is(value, shown):
    assert figure(value) == shown
