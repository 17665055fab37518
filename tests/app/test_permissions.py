"""What a pipeline's key may submit and see."""

from dataclasses import replace

import pytest

from certmark import InputError
from certmark_app.permissions import job_as_seen, require_submittable
from certmark_core.schemas.jobs import parse_spec
from certmark_store.api_keys import Caller

OWNER, PIPELINE = Caller("p", "owner", "a"), Caller("p", "pipeline", "b")


def job(kind, result=None, error=None):
    return {"kind": kind, "result": result, "error": error, "outputs": [{"name": "secret"}]}


def test_an_owner_sees_a_job_whole():
    fields = job("embed", {"anything": 1})
    assert job_as_seen(OWNER, fields) == fields


def test_a_pipeline_sees_no_order_no_control_and_no_file():
    rows = [{"hits": hits, "radius": None} for hits in (7, 3, 5)]
    seen = job_as_seen(PIPELINE, job("certify_watermark", {"triggers": rows, "control": {"n": 1}}))
    assert [row["hits"] for row in seen["result"]["triggers"]] == [3, 5, 7]
    assert (seen["result"]["control"], seen["outputs"]) == (None, ())


def test_inputs_with_equal_radii_keep_no_order_and_no_labels():
    rows = [{"radius": 0, "status": status} for status in ("unknown", "misclassified")]
    one, other = (
        job_as_seen(PIPELINE, job("certify_inputs", {"inputs": each, "coverage": coverage}))
        for each, coverage in ((rows, {"labels_taken": [1]}), (rows[::-1], {"labels_taken": [2]}))
    )
    assert one == other


def test_an_error_that_quotes_the_data_is_withheld():
    error = {"code": "outside_input_range", "detail": "Row 3 holds 0.731."}
    seen = job_as_seen(PIPELINE, job("certify_inputs", error=error))["error"]
    assert seen["code"] == error["code"]
    assert "0.731" not in seen["detail"]


@pytest.mark.parametrize("kind", ["embed", "make_triggers", "verify_ownership", "certify_unknown"])
def test_a_pipeline_sees_no_other_kind_whatever_its_shape(kind):
    with pytest.raises(InputError, match=f"cannot submit or read `{kind}` jobs"):
        job_as_seen(PIPELINE, job(kind, {"triggers": []}))


def test_a_pipeline_cannot_read_triggers_through_an_input_job(installation, triggers):
    installation.certify()  # The ordinary data has now served as triggers too.
    pipeline = replace(installation.owner, role="pipeline", key="another")

    def submit(caller, **fields):
        spec = parse_spec({"kind": "certify_inputs", "model": "m", "epsilon": 0.1, **fields})
        with installation.store.database.read() as session:
            require_submittable(session, caller, spec)

    submit(pipeline, dataset=installation.data)
    submit(installation.owner, dataset=triggers, limit=1)
    with pytest.raises(InputError, match="give a trigger set"):
        submit(pipeline, dataset=triggers)
    for cut in ("limit", "sample"):
        with pytest.raises(InputError, match="has served as `triggers`"):
            submit(pipeline, dataset=installation.data, **{cut: 1})
