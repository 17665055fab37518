import pytest

from certmark.predictions import read_predictions
from certmark_core.schemas.errors import InputError
from certmark_core.watermark.answers import from_predictions


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n0,7\n1,\n2,3\n",
        "\ufeffID;Label\r\n2;3,0\r\n\r\n1;N/A\r\n0;7\r\n",
        "Answers of the suspect\n\nlabel\tnote\tfile\n7\tx\t0.png\nnull\t\t1.png\n3\t\t2.png\n",
        ",id,prediction\n0,0,7.0\n1,1,\n2,2,3.0\n",
        "0,7\n1,\n2,3\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert from_predictions(read_predictions(tmp_path / "a.csv"), 3, 10, None) == [7, None, 3]


def test_json_is_the_apis_own_form(tmp_path):
    (tmp_path / "a.json").write_text('[{"id": 1, "label": null}, {"id": 0, "label": 4}]')
    assert from_predictions(read_predictions(tmp_path / "a.json"), 2, 10, None) == [4, None]


def test_columns_that_could_be_either_are_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("first,second\n0,1\n1,0\n")
    with pytest.raises(InputError, match="`id`"):
        read_predictions(tmp_path / "a.csv")


def test_the_form_as_it_was_exported_is_not_a_list_of_misses(tmp_path):
    (tmp_path / "a.csv").write_text("id,label\n0,\n1,\n")
    with pytest.raises(InputError, match="empty"):
        read_predictions(tmp_path / "a.csv")
