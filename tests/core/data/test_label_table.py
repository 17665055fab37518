import pytest

from certmark_core.schemas.errors import InputError
from core.data.data_files import (
    GREY,
    assert_holds,
    codes,
    image_file,
    in_folders,
    read,
    refused,
    tarred,
    zipped,
)

IMAGES = {f"set/images/{n}.png": image_file(GREY[n]) for n in range(3)}
CLEAN = "filename,label\n2.png,1\n0.png,11\n1.png,2\n"


def upload(table):
    return {"a.tgz": tarred(IMAGES | {"set/labels.csv": table})}


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        "\ufeffsep=;\r\nFileName ; LABEL;\r\n2.png;1,0;\r\n;;\r\n0.png;11,0;\r\n1.png;2,0;\r\n",
        "Labels for the audit,\nExported,2024-05-01\nRows,3\n\n" + CLEAN,
        "Image,Truth\n" + CLEAN,
        "2.png,1\n0.png,11\n1.png,2\n",
        "2.png 1\n0.png 11\n1.png 2\n",
        "1\t2.png\n11\t0.png\n2\t1.png",
        "photo,digit\n2.png,1\n0.png,11\n1.png,2\n",
        "id,label\n2,1\n0,11\n1,2\n",
        ",id,label\n0,2,1\n1,0,11\n2,1,2\n",
        "id,file,class,remarks\n0,2.png,1,\n1,0.png,11,checked\n2,1.png,2,\n",
        "path,label\nimages/2.png,1\n./set/images/0.png,11\nC:\\me\\set\\images\\1.png,2\n",
    ],
)
def test_every_form_labels_the_same_images_in_the_tables_order(table):
    assert_holds(read(upload(table)), GREY[[2, 0, 1]], [1, 11, 2])


def test_two_tables_of_one_name_need_a_split():
    files = {"images.zip": zipped(IMAGES), "test.csv": CLEAN, "test.tsv": "2.png\t1\n0.png\t0\n"}

    refused(files, "several_splits", "test.csv", "test.tsv")
    assert_holds(read(files, split="test.csv"), GREY[[2, 0, 1]], [1, 11, 2])


def test_the_order_in_which_files_are_sent_decides_nothing():
    """Which image an ambiguous cell meets first decides which column looks like the names."""
    names = ["u.png", "v.png", "p/a.png", "q/a.png", "p/b.png", "q/b.png"]
    files = {name: image_file(GREY[at]) for at, name in enumerate(names)}
    rows = "u.png,v.png,1,test", "a.png,b.png,0,train", "p/a.png,p/b.png,0,train"
    files["t.csv"] = "\n".join(["c1,c2,label,split", *rows])

    for first in (["q/a.png", "p/b.png"], ["p/a.png", "q/b.png"]):
        with pytest.raises(InputError, match="both column"):
            read({name: files[name] for name in [*first, *files]}, split="test")


def test_the_table_may_come_beside_the_archive():
    dataset = read({"images.zip": zipped(IMAGES), "LABELS.CSV": CLEAN})

    assert_holds(dataset, GREY[[2, 0, 1]], [1, 11, 2])


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("0.png", "9.png", "missing_image", ["Line 3", "`9.png`"]),
        ("0.png", "other/0.png", "missing_image", ["Line 3", "`other/0.png`"]),
        ("0.png", "", "missing_image", ["Line 3"]),
        ("0.png", "2.png", "duplicate_image", ["Line 3", "line 2"]),
        ("11", "n/a", "bad_label", ["Line 3", "`n/a`"]),
        ("11", "", "bad_label", ["Line 3", "nothing"]),
        ("11", "about 11", "bad_label", ["Line 3", "`about 11`"]),
        ("11", "1.5", "bad_label", ["Line 3", "`1.5`"]),
        (",2\n", ",2\nTotal,14\n", "missing_image", ["Line 5", "`Total`"]),
    ],
)
def test_a_bad_row_is_named(old, new, code, words):
    refused(upload(CLEAN.replace(old, new)), code, *words)


def test_unclear_columns_need_a_choice():
    table = "file,fine,coarse\n0.png,5,1\n1.png,7,0\n"

    refused(upload(table), "unclear_label_column", "`fine`", "`coarse`", "`label_column`")
    dataset = read(upload(table), label_column="coarse")
    assert_holds(dataset, GREY[:2], [1, 0])
    assert codes(dataset.info.warnings) == {"unlisted_images"}
    refused(upload("0,1\n1,2\n2,0\n"), "unclear_file_column")


def test_a_name_that_two_images_share_is_refused():
    files = {"a/0.png": image_file(GREY[0]), "b/0.png": image_file(GREY[1]), "l.csv": "0.png,1"}

    refused({"a.zip": zipped(files)}, "unclear_image", "a/0.png", "b/0.png")


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "0.png,4", "test.csv": "0.png,7"},
        {"train/labels.csv": "0.png,4", "test/labels.csv": "0.png,7"},
        {"all.csv": "train/0.png,4\ntest/0.png,7"},
        {"all.csv": "file,label,split\ntrain/0.png,4,train\ntest/0.png,7,test"},
    ],
)
def test_a_split_is_read_only_when_chosen(tables):
    images = {"train/0.png": image_file(GREY[0]), "test/0.png": image_file(GREY[1])}
    files = {"a.zip": zipped(images | tables)}

    refused(files, "several_splits", "`split`")
    assert_holds(read(files, split="test"), GREY[1:2], [7])


def test_folders_give_the_labels_only_if_no_table_names_the_images():
    files = in_folders(GREY[:2], ["cat", "dog"])

    unrelated = read({"a.zip": zipped(files | {"counts.csv": "class,count\ncat,1\ndog,1"})})
    assert_holds(unrelated, GREY[:2], [0, 1])
    assert codes(unrelated.info.warnings) == {"unused_table"}
    assert_holds(read({"a.zip": zipped(files | {"l.csv": "00.png,5\n01.png,3"})}), GREY[:2], [5, 3])
    refused({"a.zip": zipped(files | {"l.csv": "00.png,5".encode("utf-16")})}, "not_utf8")
