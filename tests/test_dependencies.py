"""What the two packages say that they need."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FULL, CLIENT = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "client")
)
EXTRA = FULL["optional-dependencies"]["mlflow"]


def test_the_clients_floors_are_those_that_make_test_floors_tries():
    assert set(CLIENT["dependencies"]) <= set(FULL["dependencies"])
    assert CLIENT["optional-dependencies"]["mlflow"] == EXTRA


def test_every_dependency_states_a_floor():
    assert [each for each in (*FULL["dependencies"], *EXTRA) if ">=" not in each] == []


def test_the_mlflow_extra_brings_what_mlflow_needs_for_s3():
    assert "boto3" in [re.split("[>[]", each)[0] for each in EXTRA]
