"""The scripts by which VNN-COMP runs a tool, with this environment as the installed one."""

import os
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from support.properties import save_distance, save_property

SCRIPTS = Path(__file__).parents[1] / "vnncomp"
SQUARE = [("-0.1", "0.3")] * 2


def run(script, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    line = [SCRIPTS / script, *arguments]
    return subprocess.run(line, env=os.environ | {"PATH": path}, capture_output=True, text=True)


def result_of(folder, asserted):
    files = save_distance(folder / "m.onnx"), save_property(folder / "p", SQUARE, 1, asserted)
    assert run("run_instance.sh", "v1", "any", *files, folder / "out", "120").returncode == 0
    return (folder / "out").read_text()


@pytest.mark.slow
def test_a_property_that_holds_is_unsat(tmp_path):
    assert result_of(tmp_path, "(>= Y_0 0.61)") == "unsat\n"


@pytest.mark.slow
def test_a_violation_comes_with_its_inputs_and_outputs(tmp_path):
    text = result_of(tmp_path, "(>= Y_0 0.5999)")
    found = re.fullmatch(r"sat\n\(\(X_0 (.*)\)\n \(X_1 (.*)\)\n \(Y_0 (.*)\)\)\n", text)
    *x, y = map(Fraction, found.groups())
    assert max(x) <= Fraction("0.3")
    assert sum(x) == pytest.approx(y)
    assert y >= Fraction("0.5999")


@pytest.mark.slow
def test_an_instance_that_does_not_fit_is_not_prepared(tmp_path):
    asked = save_property(tmp_path / "p", SQUARE, 3, "(>= Y_2 0)")
    done = run("prepare_instance.sh", "v1", "any", save_distance(tmp_path / "m.onnx"), asked)
    assert done.returncode == 1
    assert "3 outputs" in done.stderr


@pytest.mark.parametrize("script", ["install_tool.sh", "prepare_instance.sh", "run_instance.sh"])
def test_another_version_of_the_interface_is_refused(script):
    assert run(script, "v2").returncode == 2
