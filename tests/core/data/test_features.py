import gzip
import io
import itertools

import numpy as np
import pytest

from certmark_core.data.layout import model_inputs, require_fit
from core.data.data_files import COLOUR, LABELS, assert_holds, codes, read, refused, zipped

X = np.array([[5.1, -3.25, 1200], [0.5, 2, 7], [6.3, 0.125, 15], [4, 1.5, 3]], np.float32)
Y = [2, 0, 1, 0]
CLEAN = "length,width,mass,label\n5.1,-3.25,1200,2\n0.5,2,7,0\n6.3,0.125,15,1\n4,1.5,3,0\n"
LINES = CLEAN.splitlines()
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
NAMED = CLEAN.replace(",2\n", ",rosé\n").replace(",0\n", ",iris\n").replace(",1\n", ",lily\n")


def each(change, text=CLEAN):
    return "\n".join(change(n, line.split(",")) for n, line in enumerate(text.splitlines()))


SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "decimal commas, no header": GERMAN.partition("\n")[2],
    "quoted decimal commas": each(lambda n, c: ",".join(f'"{v.replace(".", ",")}"' for v in c)),
    "thousands": GERMAN.replace("1200", "1.200,0"),
    "spaced thousands": GERMAN.replace("1200", "1\u00a0200"),
    "sep line": "sep=;\n" + GERMAN,
    "case and spaces": CLEAN.upper().replace(",", " , "),
    "quoted": each(lambda n, cells: ", ".join(f'"{cell}"' for cell in cells)),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n  \n"),
    "empty columns": each(lambda n, c: ",".join(["", c[0], "", *c[1:], "", ""])),
    "named empty column": each(lambda n, c: ",".join([*c, "" if n else "notes"])),
    "remarks": each(lambda n, c: ",".join([*c, "checked" if n else "Remarks"])),
    "title": "Flowers, by site,,\n\n" + CLEAN,
    "title, no header": "Flowers\n" + BODY,
    "export details": "Exported,2024-05-01\nRows,4\nClass,Biology\n" + CLEAN,
    "group names": "Size,,,Truth\n" + CLEAN,
    "no header": BODY,
    "no header, label first": each(lambda n, c: ",".join([c[3], c[2], c[1], c[0]]), BODY),
    "label first": each(lambda n, c: ",".join([c[3], *c[:3]])),
    "pandas index": each(lambda n, c: ",".join([str(n - 1) if n else "", *c])),
    "id": each(lambda n, c: ",".join([f"s{n}" if n else "ID", *c])),
    "numbered header": "0,1,2,label\n" + BODY,
    "typographic": CLEAN.replace("-", "−").replace("5.1", "５.１"),
    "labels with a point": each(lambda n, c: ",".join(c) + (".000" if n else "")),
    "text labels": NAMED,
    "text labels, other name": NAMED.replace("label", "species"),
    "text labels, no header": NAMED.partition("\n")[2],
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_as_people_save_it_reads_like_the_clean_one(form):
    x = X[:, ::-1] if form == "no header, label first" else X

    assert_holds(read({"a.csv": SAME[form]}), x, Y)


def test_repairs_are_reported_and_a_clean_table_has_none():
    clean, saved = read({"a.csv": CLEAN}), read({"a.csv": "Flowers\n" + GERMAN})

    assert (clean.info.repairs, clean.info.feature_names) == ((), ("length", "width", "mass"))
    assert codes(saved.info.repairs) == {"separator", "title_rows", "decimal_comma"}
    assert codes(read({"a.csv": SAME["remarks"]}).info.warnings) == {"text_columns"}


def test_the_order_of_features_is_the_files_and_is_put_to_the_user():
    dataset = read({"a.csv": each(lambda n, cells: ",".join(cells[::-1]))})

    assert_holds(dataset, X[:, ::-1], Y)
    assert "`mass`, `width`, `length`" in require_fit(dataset, (3,), 3)[0].message


def test_tables_come_packed_or_from_savetxt():
    np.savetxt(text := io.BytesIO(), np.column_stack([X, Y]), header="a b c label")

    assert_holds(read({"a.txt": text.getvalue()}), X, Y)
    assert_holds(read({"a.csv.gz": gzip.compress(CLEAN.encode())}), X, Y)
    both = {"a.zip": zipped({"train.csv": "\n".join(LINES[:2]), "test.csv": CLEAN})}
    assert_holds(read(both, split="test"), X, Y)
    refused(both, "several_splits")


@pytest.mark.parametrize(
    "cell", ["NaN", "inf", "n/a", "#DIV/0!", "about 7", "(7)", "7-", "7%", "1_0", "10²", "1e99"]
)
def test_a_cell_that_is_no_number_is_named(cell):
    table = CLEAN.replace(",7,", f",{cell},")

    refused({"a.csv": table}, "not_a_number", "Line 3", f"`{cell}`", "`mass`")


@pytest.mark.parametrize(
    ("table", "code", "words"),
    [
        (CLEAN.replace(",7,", ",,"), "not_a_number", ["Line 3", "nothing"]),
        (BODY.replace("5.1", "n/a"), "not_a_number", ["Line 1", "`n/a`"]),
        ("?,?,iris\n1.5,2,iris\n2.5,3,lily", "not_a_number", ["Line 1"]),
        (CLEAN.replace("label\n", "label\ncm,cm,g,\n"), "not_a_number", ["Line 2", "`cm`"]),
        (GERMAN.replace("0,5", "0.5"), "not_a_number", ["Line 3", "`0.5`", "comma"]),
        (CLEAN.replace("1200", "1,200"), "ragged_table", ["Line 2", "1,200"]),
        (CLEAN.replace(",7,", ","), "ragged_table", ["Line 3"]),
        (CLEAN.replace(",7,", ',"7,'), "bad_quotes", ["Line 3"]),
        (NAMED.replace("lily", "Iris"), "bad_label", ["Line 4", "`Iris`", "`iris`"]),
        (NAMED.replace("lily", "iris."), "bad_label", ["Line 4", "`iris.`"]),
        (NAMED.replace("lily", "<b>iris</b>"), "bad_label", ["Line 4"]),
        (NAMED.replace("lily", "\x1b[1mlily"), "bad_label", ["Line 4", "control"]),
        (NAMED + "15.9,0.375,1225,Total\n", "bad_label", ["Line 6", "`Total`"]),
        (CLEAN.replace("mass", "target"), "unclear_label_column", ["`target`", "`label`"]),
        (each(lambda n, c: ",".join(c[:3])), "unclear_label_column", ["`label_column`"]),
        (NAMED.encode("cp1252"), "not_utf8", ["Line 2", "UTF-8"]),
        (CLEAN.encode("utf-16"), "not_utf8", ["UTF-8"]),
        (CLEAN.encode("utf-16-le"), "not_utf8", ["UTF-8"]),
        (LINES[0], "no_data", []),
        ("", "no_data", []),
        (zipped({"[Content_Types].xml": "<a/>"}), "unknown_format", ["CSV"]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_doubtful_table_is_refused_with_its_line(table, code, words):
    refused({"a.csv": table}, code, *words)


def test_accents_stored_apart_are_the_same_class():
    dataset = read({"a.csv": "a,label\n1,rosé\n2,rose\u0301\n3,iris"})

    assert (dataset.y.tolist(), dataset.info.class_names) == ([1, 1, 0], ("iris", "rosé"))


@pytest.mark.parametrize(
    ("table", "cell", "point", "comma"),
    [
        ("a;label\n1.234;0", "1.234", 1.234, 1234),
        ("a\tlabel\n1,234\t0", "1,234", 1234, 1.234),
        ('a,label\n"1,234",0', "1,234", 1234, 1.234),
    ],
)
def test_a_mark_with_two_meanings_needs_the_option(table, cell, point, comma):
    refused({"a.csv": table}, "ambiguous_number", "Line 2", f"`{cell}`", "`decimal`")
    assert read({"a.csv": table}, decimal=".").x[0, 0] == np.float32(point)
    assert read({"a.csv": table}, decimal="comma").x[0, 0] == np.float32(comma)


def test_one_stray_comma_does_not_turn_decimals_into_thousands():
    refused({"a.csv": "a;label\n0,5;0\n1.234;1"}, "ambiguous_number", "Line 3")


def test_options_settle_the_columns():
    indexed = {"a.csv": each(lambda n, cells: ",".join([str(n), *cells]), BODY)}
    indexed["a.csv"] = "Flowers\n" + indexed["a.csv"]

    refused(indexed, "unclear_label_column", "Line 2")
    assert_holds(read(indexed, label_column="last"), X, Y)
    assert_holds(read(indexed, label_column="5", ignore_columns="2, 3"), X[:, 2:], Y)
    assert_holds(read({"a.csv": CLEAN.replace("label", "Kind")}, label_column="kind"), X, Y)
    refused({"a.csv": CLEAN}, "unknown_column", "`kind`", "`length`", label_column="kind")


def test_a_header_of_numbers_needs_the_option():
    counting = {"a.csv": "0,1,2,3\n" + BODY}
    wavelengths = {"a.csv": "400,410,species\n" + "0.5,0.25,iris\n" * 10}

    refused(counting, "unclear_header", "`header`")
    assert_holds(read(counting, header=True, label_column="last"), X, Y)
    assert len(read(counting, header=False)) == 5
    refused(wavelengths, "unclear_header", "`species`")
    assert read(wavelengths, header=True).info.class_names == ("iris",)


def pixel_table(images):
    return "\n".join(
        ",".join(map(str, [label, *image.ravel()]))
        for label, image in zip(LABELS, images, strict=True)
    )


def test_a_table_of_pixels_reaches_a_model_in_either_order():
    last, first = COLOUR, COLOUR.transpose(0, 3, 1, 2)
    for stored, wanted in itertools.product((last, first), repeat=2):
        shape = None if stored is wanted else stored.shape[1:]
        options = {"label_column": "first", "pixels": True, "image_shape": shape}
        x = read({"a.csv": pixel_table(stored)}, **options).x
        np.testing.assert_array_equal(model_inputs(x, wanted.shape[1:]), wanted / np.float32(255))


def test_what_is_no_table_of_such_pixels_is_refused():
    files, options = {"a.csv": pixel_table(COLOUR)}, {"label_column": "first"}
    refused(files, "shape_mismatch", "5×5", "90", image_shape="5x5", **options)
    files = {"a.csv": pixel_table(COLOUR + 0.5)}
    refused(files, "not_a_pixel", "Line 1", "column 2", pixels=True, **options)
