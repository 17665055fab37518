import math
import sys
from importlib import import_module
from typing import get_args

import pytest
from pydantic import ValidationError

from certmark_core.jobs.protocol import (
    Finished,
    JobKind,
    Outcome,
    Round,
    Span,
    load_job,
    typed_kind,
)
from certmark_core.schemas.base import Schema
from certmark_core.schemas.jobs import AnyJobSpec
from support.local_jobs import LocalInputs, run_job


class One(Schema):
    value: int


class Total(Schema):
    total: float


def advance(spec, inputs, finished: Finished[Total, Total] | None):
    if finished is None:
        return Round([Span(start=1, stop=5), One(value=100)], Total(total=0.5), 1, "adding")
    return Outcome(Total(total=sum(part.total for part in (finished.state, *finished.answers))))


def run(spec, shard: Span | One, inputs):
    return Total(
        total=shard.value if isinstance(shard, One) else sum(range(shard.start, shard.stop))
    )


ADDING = typed_kind(advance, run)


def test_a_kind_sees_its_schemas_and_the_worker_sees_json(tmp_path):
    first = ADDING.advance(None, None, None)

    assert first.shards == [{"start": 1, "stop": 5}, {"value": 100}]
    assert first.state == {"total": 0.5}
    assert run_job(ADDING, None, LocalInputs(tmp_path)).result == Total(total=110.5)


@pytest.mark.parametrize("shard", [{}, {"start": 1}, {"start": 1, "stop": 2, "value": 3}])
def test_a_shard_of_no_declared_type_is_not_run(shard):
    with pytest.raises(ValidationError):
        ADDING.run(None, shard, None)


@pytest.mark.parametrize("bad", [{}, {"total": "many"}, {"total": math.nan}, {"total": 1, "x": 1}])
def test_a_state_or_answer_of_no_declared_type_is_not_used(bad):
    for finished in (Finished(bad, [{"total": 1}]), Finished({"total": 1}, [bad])):
        with pytest.raises(ValidationError):
            ADDING.advance(None, None, finished)


def test_every_kind_of_request_has_its_module():
    for spec in get_args(AnyJobSpec):
        module = import_module(f"certmark_core.jobs.{spec.model_fields['kind'].default}")
        assert isinstance(module.KIND, JobKind)
    assert load_job({"kind": "read_upload", "model": "m"})[0].model == "m"


@pytest.mark.parametrize("name", ["diagnosis", "certify_watermark.sampling", "missing", ""])
def test_a_name_that_is_no_kind_is_never_imported(monkeypatch, name):
    monkeypatch.delitem(sys.modules, f"certmark_core.jobs.{name}", raising=False)
    with pytest.raises(ValidationError):
        load_job({"kind": name})
    assert f"certmark_core.jobs.{name}" not in sys.modules
