"""A certificate counts for a check only if it answers that very question.

The certificates are those that the first release signed.
"""

import base64
import json
from pathlib import Path

import pytest

from certmark import CheckError, ModelOptions, check_certificate
from certmark.gating.matching import Wanted, mismatches, objections
from certmark.gating.rules import Rules
from certmark.gating.schema import Check, DataSource, Promotion
from certmark_core.claims.registry import CERTIFICATES, certificate_kind
from certmark_core.schemas.statement import UploadRecord

RECORD = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture(scope="module")
def signed():
    """One statement of each kind, by its job's name."""
    keys, rows = (RECORD / "public-keys.pem").read_bytes(), (RECORD / "rows.json").read_text()
    envelopes = (base64.b64decode(row["envelope"]) for row in json.loads(rows)["certificates"])
    statements = [check_certificate(envelope, keys).statement for envelope in envelopes]
    return {certificate_kind(each).job: each for each in statements}


def own_check(statement, **extras):
    settings = statement.predicate["settings"]
    spec = CERTIFICATES[settings["kind"]].spec(**settings)
    data = {f: DataSource(id=record["id"]) for f, record in statement.predicate["datasets"].items()}
    return Check(name="", spec=spec, data=data, **{"allow_uploaded_labels": False} | extras)


def differences(statement, check, **options):
    read_as = statement.predicate["model"]["read_as"]
    wanted = {field: Wanted.of(source, RECORD) for field, source in check.data.items()}
    reading = ModelOptions.model_validate(read_as | options, extra="ignore")
    return "; ".join(mismatches(statement, check, wanted, reading))


def changed(statement, **fields):
    return statement.model_copy(update={"predicate": statement.predicate | fields})


def test_each_certificate_answers_its_own_question_and_no_other_kinds(signed):
    watermark, inputs = signed["certify_watermark"], signed["certify_inputs"]
    assert [differences(each, own_check(each)) for each in (watermark, inputs)] == ["", ""]
    assert differences(inputs, own_check(watermark)) == "it is from certify_inputs"
    with pytest.raises(CheckError, match="urn:other"):
        differences(
            watermark.model_copy(update={"predicate_type": "urn:other"}), own_check(watermark)
        )


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("certify_watermark", "alpha", 1e-9),
        ("certify_watermark", "norm", 3.0),
        ("certify_watermark", "parameters", ("fc1.*",)),
        ("certify_watermark", "require", None),
        ("certify_inputs", "epsilon", 0.77),
        ("certify_inputs", "arithmetic", "float32"),
        ("certify_inputs", "sample", 3),
    ],
)
def test_every_setting_is_compared(signed, kind, field, value):
    check = own_check(signed[kind])
    other = check.model_copy(update={"spec": check.spec.model_copy(update={field: value})})
    assert differences(signed[kind], other).startswith(f"its `{field}` is")


@pytest.mark.parametrize(
    "option", [{"architecture": "cnn"}, {"activation": "tanh"}, {"mean": [0.5]}, {"std": [2]}]
)
def test_the_same_weights_read_another_way_do_not_count(signed, option):
    statement = signed["certify_inputs"]
    assert f"its `{next(iter(option))}`" in differences(statement, own_check(statement), **option)


def test_other_data_does_not_count(signed):
    check = own_check(statement := signed["certify_inputs"])
    other = check.model_copy(update={"data": {"dataset": DataSource(name="harder")}})
    assert differences(statement, other).endswith("not 'harder'")


def test_uploaded_labels_count_only_where_they_are_allowed(signed):
    statement = changed(signed["certify_watermark"], labels="uploaded")
    assert "did not draw" in differences(statement, own_check(statement))
    assert differences(statement, own_check(statement, allow_uploaded_labels=True)) == ""


def test_a_repair_must_be_allowed_by_name(signed):
    model = signed["certify_inputs"].predicate["model"]
    read_as = model["read_as"] | {"repairs": [{"code": "evaluation_mode", "message": ""}]}
    statement = changed(signed["certify_inputs"], model=model | {"read_as": read_as})

    def objected(*allowed):
        return objections(statement, own_check(statement, allow_repairs=allowed), ModelOptions())

    (objection,) = objected("no_runtime")
    assert 'allow_repairs = ["evaluation_mode"]' in objection
    assert not objected("evaluation_mode")


def test_a_pinned_data_set_of_several_files_counts_only_under_the_policys_names():
    """Other names would be another question, and so get another sample."""

    def mismatch(*names):
        files = [{"name": name, "sha256": "0", "size": 1} for name in names]
        record = UploadRecord(id="d", name=None, sha256="a" * 64, files=files, read_as={})
        source = DataSource(path=["data/x.npy", "folder"], sha256="a" * 64)
        return Wanted.of(source, RECORD).mismatch(record)

    assert mismatch("x.npy", "folder.zip") is None
    assert mismatch("x_v1.npy", "folder.zip") == "has its files under other names"
    assert mismatch("x.npy.zip", "folder.zip") == "has its files under other names"


@pytest.mark.parametrize(
    ("path", "name", "counts"),
    [
        ("test.csv", "test.csv.zip", False),  # The reader would leave it out.
        ("cats.zip", "cats", False),
        ("cats.zip", "cats.zip", True),
        ("v1.2", "v1.2.zip", True),
        ("my.cats/", "my.cats.zip", True),
        ("at.hand", "at.hand.zip", True),
    ],
)
def test_only_a_folder_may_have_gained_a_zip_suffix(tmp_path, path, name, counts):
    (tmp_path / "at.hand").mkdir()
    files = [{"name": each, "sha256": "0", "size": 1} for each in ("train.csv", name)]
    record = UploadRecord(id="d", name=None, sha256="a" * 64, files=files, read_as={})
    source = DataSource(path=["train.csv", path], sha256="a" * 64)

    assert (Wanted.of(source, tmp_path).mismatch(record) is None) == counts


def test_a_policy_warns_of_a_certificate_whose_model_was_compared_with_nothing(signed):
    statement, rows = signed["certify_inputs"], json.loads((RECORD / "rows.json").read_text())
    read_as = ModelOptions.model_validate(statement.predicate["model"]["read_as"], extra="ignore")
    rules = Rules(read_as, (own_check(statement),), Promotion(), RECORD)
    envelopes = [base64.b64decode(row["envelope"]) for row in rows["certificates"]]

    [outcome] = rules.check(envelopes, (RECORD / "public-keys.pem").read_bytes(), ()).outcomes

    assert "compared with NOTHING" in outcome.notes[0]


@pytest.mark.parametrize(
    ("found", "counts"),
    [
        ({}, True),
        ({"fixes_input_shape": True}, True),
        ({"fixes_input_shape": False}, False),
        ({"fixes_input_shape": False, "repairs": [{"code": "folder_shape", "message": ""}]}, True),
    ],
)
def test_a_shape_that_an_option_chose_must_be_the_policys(signed, found, counts):
    model = signed["certify_inputs"].predicate["model"]
    read_as = model["read_as"] | {"format": "onnx", "assumptions": []} | found
    statement = changed(signed["certify_inputs"], model=model | {"read_as": read_as})

    assert differences(statement, own_check(statement)) == ""
    assert (differences(statement, own_check(statement), input_shape=None) == "") == counts
