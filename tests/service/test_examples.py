"""The pipelines in examples/, linted and run."""

import subprocess
from pathlib import Path

import pytest
import yaml

from certmark import Policy
from support import servers
from support.versions import holder, register_onnx, write_policy

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def github_commands():
    jobs = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]
    lines = (step.get("run") for job in jobs.values() for step in job["steps"])
    return [line for line in lines if line and not line.startswith("pip install")]


def gitlab_commands():
    jobs = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())
    return [*jobs["gate"]["script"], *jobs["deploy"]["script"]]


def test_the_workflow_passes_actionlint():
    subprocess.run([servers.program("actionlint"), EXAMPLES / "github-actions.yml"], check=True)


def test_the_policy_loads():
    checks = Policy.load(EXAMPLES / "policy.toml").checks
    assert [check.name for check in checks] == ["watermark", "robustness"]


@pytest.mark.parametrize(
    ("commands", "report"), [(github_commands, "summary.md"), (gitlab_commands, "certmark.xml")]
)
def test_a_pipeline_promotes_a_marked_version(
    embedded, as_pipeline, owner, registry, tmp_path, commands, report
):
    name = commands.__name__
    register_onnx(owner / "marked.safetensors", name)
    write_policy(tmp_path)
    (tmp_path / "certmark.pem").write_bytes(embedded.client.public_keys())
    variables = f"MODEL=models:/{name}/1 GITHUB_STEP_SUMMARY=summary.md"
    said = servers.shell("\n".join([variables, *commands()]), tmp_path, **as_pipeline)
    assert said.count("Verdict: pass") == 2
    assert holder(registry, name) == "1"
    assert "ownership past 0.005" in (tmp_path / report).read_text()
