"""Jobs that earlier versions left unfinished, as they stored them, end as they did then."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.servers import environment

RECORDS = Path(__file__).with_name("in_flight")


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, each in items for at, leaf in leaves(each, f"{path}/{key}").items()}


@pytest.mark.slow
@pytest.mark.parametrize("record", ["format-1", "format-2"])
def test_jobs_stopped_at_every_sort_of_step_end_as_before(record, tmp_path):
    with tarfile.open(RECORDS / f"{record}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "ends.json").read_text())
    line = [sys.executable, RECORDS / "record.py", "finish", tmp_path]

    done = subprocess.run(line, env=environment(device="cpu"), capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert {end["status"] for end in expected.values()} == {"succeeded", "signing"}
    # A result may have gained fields, and another processor may round float32 sums differently.
    ends = json.loads(done.stdout)
    for job, end in expected.items():
        if "warnings" in (end.get("result") or {}):  # It may have gained some of these too.
            codes, result = (
                {each["code"] for each in end["result"]["warnings"]},
                ends[job]["result"],
            )
            result["warnings"] = [each for each in result["warnings"] if each["code"] in codes]
    now = leaves(ends)
    for path, then in leaves(expected).items():
        near = pytest.approx(then, rel=1e-3, abs=1e-6) if isinstance(then, float) else then
        assert now[path] == near, path
