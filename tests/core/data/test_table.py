import subprocess
import sys

import pytest

from certmark_core.data.table import read_table


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('id,label\nt1,3\nt2,\n"t,3",cat\n', [2, 3, 4]),
        ('\ufeffsep=;\r\n"Answers\r\nof May"\r\n\r\nID;Label\r\nt1;3\r\nt2;\r\nt,3;cat', [6, 7, 8]),
    ],
)
def test_rows_keep_their_lines_and_empty_cells(text, lines):
    table = read_table(text.encode(), "answers.csv", known=["id", "label"])

    assert [column.key for column in table.columns] == ["id", "label"]
    assert [row.cells for row in table.rows()] == [["t1", "3"], ["t2", ""], ["t,3", "cat"]]
    assert [row.line for row in table.rows()] == lines
    assert table.count == 3


def test_without_a_header_no_row_is_lost():
    table = read_table(b"t1,\nt2,3\nt3,4\n", "answers.csv", known=["id", "label"])

    assert [row.cells for row in table.rows()] == [["t1", ""], ["t2", "3"], ["t3", "4"]]


@pytest.mark.parametrize(
    ("module", "unused"),
    [("read_dataset", {"torch", "PIL"}), ("table", {"torch", "PIL", "numpy"})],
)
def test_a_reader_loads_no_library_before_it_needs_it(module, unused):
    code = f"import sys, certmark_core.data.{module}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert unused & set(loaded) == set()
