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
        "# id label\n0.000000e+00 7.000000e+00\n1.000000e+00 nan\n2.000000e+00 3.000000e+00\n",
        "id,label\n0,\uff17\n1,\n2,\uff13\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert from_predictions(read_predictions(tmp_path / "a.csv"), 3, 10, None) == [7, None, 3]


@pytest.mark.parametrize(
    "text",
    [
        '[{"id": 1, "label": null}, {"id": 0, "label": 4}]',
        '\ufeff[{"id": 0.0, "label": 4.0, "score": 0.9}, {"id": 1.0, "label": NaN}]',
        '[{"id": "0.png", "label": "4"}, {"id": "1.png", "label": ""}]',
    ],
)
def test_json_reads_the_same_whatever_wrote_it(tmp_path, text):
    (tmp_path / "a.json").write_bytes(text.encode())
    assert from_predictions(read_predictions(tmp_path / "a.json"), 2, 10, None) == [4, None]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '[{"id": 0, "label": 4}\n{"id": 1}]', "not JSON: .* line 2"),
        ("a.json", '{"0": 4}', "not a list"),
        ("a.json", '[{"id": 0, "label": 4}, {"id": 1}]', "Entry 2 .* lacks"),
        ("a.json", '[{"id": 0, "label": 0.5}]', "Entry 1 .* `label`"),
        ("a.json", '[{"id": 0, "label": true}]', "Entry 1 .* `label`"),
        ("a.csv", 'id,label\n0,cat\n1,"sea\nlion"\n', "Line 3 .* `label`"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_predictions(tmp_path / name)


def test_columns_that_could_be_either_are_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("first,second\n0,1\n1,0\n")
    with pytest.raises(InputError, match="`id`"):
        read_predictions(tmp_path / "a.csv")


def test_the_form_as_it_was_exported_is_not_a_list_of_misses(tmp_path):
    (tmp_path / "a.csv").write_text("id,label\n0,\n1,\n")
    with pytest.raises(InputError, match="empty"):
        read_predictions(tmp_path / "a.csv")
