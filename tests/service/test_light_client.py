"""`certmark-client`, alone in a fresh environment, decides as the full package does."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from support import gating, servers

pytestmark = pytest.mark.slow

CLIENT = Path(__file__).parents[2] / "client"


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if not path.is_symlink())


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """Runs the command of an environment that holds nothing else, not even pip."""
    folder = tmp_path_factory.mktemp("light")
    env = {name: value for name, value in servers.environment().items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", CLIENT
    subprocess.run(pip, check=True, env=env, capture_output=True)
    assert size(folder / "lib") < 300e6
    assert not list(folder.glob("lib/*/site-packages/torch*"))

    def run(*arguments, cwd=folder, **settings):
        given = {f"CERTMARK_{name.upper()}": value for name, value in settings.items()}
        line = [folder / "bin" / "certmark", *arguments]
        return subprocess.run(line, env=env | given, cwd=cwd, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("name", "status"), [("marked", 0), ("unmarked", 1)])
def test_it_gates_and_checks_offline(light, embedded, as_pipeline, owner, tmp_path, name, status):
    (tmp_path / "policy.toml").write_text(gating.WATERMARK_CHECK)
    (tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    model = gating.onnx_model(owner / f"{name}.safetensors")
    options = {"save_as_external_data": True, "location": "weights.data"}
    onnx.save(model, tmp_path / "m.onnx", **options)
    check = "check", "certificates/check-1.json", "--policy", "policy.toml", "--model", "m.onnx"

    gated = light("gate", "policy.toml", "m.onnx", cwd=tmp_path, **as_pipeline)
    ours = light(*check, "--public-key", "key.pem", cwd=tmp_path)
    full = servers.command(*check, "--public-key", "key.pem", cwd=tmp_path)

    assert (gated.returncode, ours.returncode, full.returncode) == (status,) * 3, gated.stderr
    assert ours.stdout.split() == full.stdout.split()


def test_it_reads_a_table_of_answers(light, embedded, owner, tmp_path):
    (tmp_path / "answers.csv").write_text("id;label\n" + "".join(f"{n};1\n" for n in range(64)))
    test = "verify-ownership", "--triggers", "owner-triggers", "--predictions", "answers.csv"
    done = light(*test, cwd=tmp_path, url=embedded.url, api_key=embedded.key)
    assert "Watermark not detected" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "line", ["serve", "worker", "demo", "keys list", "list models", "gate p m"]
)
def test_what_needs_the_service_says_so(light, tmp_path, line):
    (tmp_path / "p").write_text(gating.WATERMARK_CHECK)
    (tmp_path / "m").touch()
    done = light(*line.split(), cwd=tmp_path)
    assert (done.returncode, "needs the full package `certmark`" in done.stderr) == (2, True)
