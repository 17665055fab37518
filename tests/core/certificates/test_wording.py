import pytest

from certmark_core.certificates.formatting import figure, percent


@pytest.mark.parametrize(
    ("value", "shown"), [(0.6869, "0.686"), (0.3, "0.3"), (1.19999e-5, "1.19e-05"), (0, "0")]
)
def test_a_radius_is_never_shown_larger_than_it_is(value, shown):
    assert figure(value) == shown


def test_only_all_of_them_is_a_hundred_percent():
    assert [percent(share) for share in (0.9999, 1, 0.29)] == ["99.9%", "100.0%", "29.0%"]
