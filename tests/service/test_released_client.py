"""certmark 0.1's own command line, taken from git history, against today's server."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from certmark import Policy
from support import gating, servers

pytestmark = pytest.mark.slow

RELEASE = "5933174"
FOLDERS = ("client", "core")
POLICY = f"""
[model]
architecture = "mlp"
{gating.WATERMARK_CHECK}
[[check]]
kind = "certify_inputs"
dataset = "ordinary.npz"
epsilon = 0.01
require = {{ accuracy = 0.9 }}
"""


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def released(here, tmp_path_factory):
    """Runs a released command in `here`, checks its exit status and returns what it printed."""
    git = [servers.program("git"), "-C", Path(__file__).parents[2]]
    archived = subprocess.run([*git, "archive", RELEASE, *FOLDERS], capture_output=True)
    if archived.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which a shallow clone lacks")
    source = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(source, filter="data")
    path = {"PYTHONPATH": ":".join(str(source / folder) for folder in FOLDERS)}

    code = "import certmark as a, certmark_core as b; print(a.__file__, b.__file__, sep='\\n')"
    env = servers.environment() | path
    found = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=here, text=True)
    assert [Path(file).is_relative_to(source) for file in found.splitlines()] == [True, True]

    def run(*arguments, status=0, **settings):
        line, env = [*servers.CERTMARK, *arguments], servers.environment(**settings) | path
        done = subprocess.run(line, env=env, cwd=here, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def as_owner(embedded, released, here):
    """An owner's settings, after the released client has made the triggers that `marked` knows."""
    owner = {"url": embedded.url, "api_key": embedded.key}
    source = released("upload-data", gating.write_ordinary_data(here), **owner).strip()
    released(
        "make-triggers", "--source", source, "--name", "owner-triggers", "--out", "./", **owner
    )
    gating.write_models(here, here / "triggers.npz")
    (here / "key.pem").write_text(released("public-key", **owner))
    return owner


def test_it_certifies_a_watermark_and_inputs_and_checks_both_offline(released, as_owner):
    model = released("upload-model", "marked.safetensors", "--architecture", "mlp", **as_owner)
    watermark = "certify", model.strip(), "owner-triggers", "--noise-std", "0.01"
    watermark += "--require-ownership-radius", "0.005"
    inputs = "certify-inputs", model.strip(), "ordinary.npz", "--epsilon", "0.01"
    inputs += "--require-accuracy", "0.9"

    for job, field, value in (
        (watermark, "labels", "committed"),
        (inputs, "certified_accuracy", 1),
    ):
        out = f"{job[0]}.json"
        result = json.loads(released(*job, "--json", "--out", out, **as_owner))["result"]
        assert (result["verdict"], result[field]) == ("pass", value)

        check = "check", out, "--public-key", "key.pem", "--model"
        assert "its SHA-256 matches" in released(*check, "marked.safetensors")
        assert "another model" in released(*check, "unmarked.safetensors", status=1)


@pytest.mark.parametrize(("model", "status"), [("marked", 0), ("unmarked", 1)])
def test_its_gate_and_its_offline_check_reach_todays_verdicts(
    embedded, released, as_owner, as_pipeline, here, model, status
):
    file, saved = f"{model}.safetensors", [f"certificates/check-{n}.json" for n in (1, 2)]
    (here / "policy.toml").write_text(POLICY)

    released("gate", "policy.toml", file, status=status, **as_pipeline)

    (here / "list.json").write_text(released("revocations", **as_pipeline))
    flags = "--public-key", "key.pem", "--revocations", "list.json", "--policy", "policy.toml"
    released("check", *saved, *flags, "--model", file, status=status)
    envelopes, keys = [(here / name).read_bytes() for name in saved], embedded.client.public_keys()
    today = Policy.load(here / "policy.toml").check(envelopes, keys, here / file)
    assert [outcome.passed for outcome in today.outcomes] == [status == 0, True]
