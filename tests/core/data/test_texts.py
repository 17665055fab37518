"""Labelled texts, however they were saved."""

import csv
import gzip
import io
import json

import numpy as np
import pytest

from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

TEXTS = ['a "fine", warm film', "10", "dull; cold\nand poor", "café, 1930s", "=SUM(A1)", "so-so"]
LABELS = [1, 1, 0, 1, 0, 0]
ROWS = list(zip(TEXTS, LABELS, strict=True))


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def lines(**more):
    return "".join(json.dumps({"text": t, "label": y, **more}) + "\n" for t, y in ROWS)


def read(tmp_path, name, content, **options):
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset([NamedFile(name, tmp_path / "file")], DatasetOptions(**options))


def arrays(**named):
    np.savez(file := io.BytesIO(), **named)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", table([("text", "label"), *ROWS]), {}),
        ("a.csv", "\ufeff" + table([("My reviews",), (), ("TEXT", " Label"), *ROWS, ("", "")]), {}),
        ("a.csv", table([("Review", "Sentiment"), *ROWS], delimiter=";"), {}),
        ("a.tsv", table([("label", "sentence"), *(r[::-1] for r in ROWS)], delimiter="\t"), {}),
        ("a.csv", table(ROWS), {}),
        ("a.csv", table([("", "tweet", "y"), *((n, *r) for n, r in enumerate(ROWS))]), {}),
        ("a.csv", table([("text", "label", "label_text"), *((*r, "any") for r in ROWS)]), {}),
        (
            "a.csv",
            table([("said", "stars", "length"), *((*r, 3) for r in ROWS)]),
            {"text_column": "Said", "label_column": "stars"},
        ),
        (
            "a.csv",
            table([("tweet_id", "place", "text", "target"), *((91, "", *r) for r in ROWS)]),
            {},
        ),
        ("a.jsonl", lines(), {}),
        ("a.JSON", "\ufeff\r\n" + lines(idx=4, tags=["x"]).replace("\n", "\r\n\r\n"), {}),
        ("a.jsonl.gz", gzip.compress(lines().encode(), mtime=0), {}),
        ("a.json", json.dumps([{"Sentence": t, "Label": y} for t, y in ROWS], indent=2), {}),
        ("a.npz", arrays(x=TEXTS, y=LABELS), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_way_of_saving_gives_the_same_texts_and_labels(name, content, options, tmp_path):
    data = read(tmp_path, name, content, **options)

    assert [text.decode() for text in data.x] == TEXTS
    assert (data.y.tolist(), data.info.dtype, data.info.shape) == (LABELS, "text", ())


def test_a_table_with_features_beside_its_remarks_stays_a_table_of_features(tmp_path):
    data = read(tmp_path, "a.csv", "comment,size,label\ntall,2.5,1\nshort,1.5,0\n")

    assert data.x.tolist() == [[2.5], [1.5]]


def test_a_tokenizers_mask_marks_the_padding(tmp_path):
    ids, mask = np.array([[2, 7, 3], [2, 3, 0]]), np.array([[1, 1, 1], [1, 1, 0]])
    saved = arrays(input_ids=ids, attention_mask=mask, token_type_ids=0 * ids, labels=[1, 0])

    assert read(tmp_path, "a.npz", saved).x.tolist() == [[2, 7, 3], [2, 3, -1]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "text,label\nfine,1\n,0\ndull,0\n", "Line 3 .* has no text"),
        ("a.csv", "text,label\nfine,1\npoor,\ndull,0\n", "Line 3 .* nothing for a label"),
        ("a.csv", "text,label\nfine,1\npoor,0.5\n", "not a class number"),
        ("a.csv", "premise,hypothesis,label\na b,c d,1\ne f,g h,0\n", "pairs cannot be read"),
        ("a.jsonl", '{"text": "fine", "label": 1}\n{"text": "dull"', "Line 2 .* not JSON"),
        ("a.jsonl", '{"text": "fine", "label": 1}\n\n[1]', "Line 3 .* not a record"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1}', "half of a character"),
        ("a.jsonl", '{"text": "fine", "stars": 1, "year": 1930}', "holds the labels"),
        ("a.jsonl", json.dumps({"text": "a" * 100_001, "label": 1}), "bytes in one text"),
        ("a.json", "[" * 100_000, "not JSON"),
        ("a.jsonl", lines().encode("utf-16"), "not UTF-8"),
        (
            "a.npz",
            arrays(input_ids=[[2, 3]], token_type_ids=[[0, 1]], y=[1]),
            "`token_type_ids` are not all 0",
        ),
    ],
    ids=range(12),
)
def test_a_fault_is_named(name, content, said, tmp_path):
    with pytest.raises(InputError, match=said):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "texts", [['"Jaws" is fine', "dull"], ['"so it begins', 'and ends"', "ok"]]
)
def test_tab_separated_texts_may_have_no_quoting(texts, tmp_path):
    data = read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))

    assert [text.decode() for text in data.x] == texts
