import pytest

from certmark.cli.output import say, table


@pytest.mark.parametrize("name", ["<script>", "=1+1", "a|b", "[red]x[/red]", ":smile:"])
def test_a_name_stays_text_in_a_table(capsys, name):
    table(("name", "size"), [(name, 1)])
    assert capsys.readouterr().out.split()[-2:] == [name, "1"]


def test_what_a_terminal_would_obey_is_spelled_out(capsys):
    say("a\x1b[2Jb\u202ec")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\u202ec\n"
