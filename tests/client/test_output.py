import pytest

from certmark.cli.output import figure, percent, say, table


@pytest.mark.parametrize(
    ("value", "shown"), [(0.6869, "0.686"), (0.3, "0.3"), (1.19999e-5, "1.19e-05"), (0, "0")]
)
def test_a_radius_is_never_shown_larger_than_it_is(value, shown):
    assert figure(value) == shown


def test_only_all_of_them_is_a_hundred_percent():
    assert [percent(share) for share in (0.9999, 1, 0.29)] == ["99.9%", "100.0%", "29.0%"]


@pytest.mark.parametrize("name", ["<script>", "=1+1", "a|b", "[red]x[/red]", ":smile:"])
def test_a_name_stays_text_in_a_table(capsys, name):
    table(("name", "size"), [(name, 1)])
    assert capsys.readouterr().out.split()[-2:] == [name, "1"]


def test_what_a_terminal_would_obey_is_spelled_out(capsys):
    say("a\x1b[2Jb\u202ec")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\u202ec\n"
