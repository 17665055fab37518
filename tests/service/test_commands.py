"""The command line, and starting the service."""

import json
import stat
import subprocess
import sys

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark_core.certificates.envelope import public_pem
from support import servers

CERTIFY = [
    "certify",
    "model.safetensors",
    "data.npz",
    "--architecture",
    "mlp",
    "--noise-std",
    "0.05",
]


def test_certify_says_what_it_proved_and_about_which_model(embedded, tiny, tmp_path):
    flags = ["--require-accuracy", "0.9", "--require-radius", "0.05", "--out", tmp_path / "c.json"]
    done = embedded.command(*CERTIFY, *flags, "--norm", "L2", cwd=tiny)
    assert done.returncode == 0, done.stderr
    assert "Except with probability 0.001, the smoothed model" in done.stdout
    assert "certified accuracy" in done.stdout
    assert json.loads((tmp_path / "c.json").read_text())["signatures"]


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--require-ownership-radius", "9"], 1, "could be proved with `noise_std`"),
        (["--require-ownership-radius", "0.01", "--seed", "1"], 1, "Verdict: none"),
        (["--require-ownership-radius", "0.01", "--method", "approximate"], 1, "Nothing is proved"),
        (["--parameters", "fc2.bias"], 0, "change to 1 chosen tensor, and to no other"),
        (["--method", "approximate", "--out", "old.json"], 2, "old.json was not written"),
        (["--norm", "0"], 2, "a norm is a number from 1"),
        (["--parameters", "[red]"], 2, "'[red]' matches none"),
        (["--control", "nothing.npz"], 2, "neither a file nor"),
    ],
)
def test_the_exit_status_tells_a_fail_from_an_error(embedded, tiny, flags, status, said):
    done = embedded.command(*CERTIFY, *flags, cwd=tiny)
    assert done.returncode == status
    assert said in done.stdout + done.stderr


def test_an_unreachable_service_is_an_error_and_no_verdict(tiny):
    done = servers.command(*CERTIFY, cwd=tiny, url=f"http://127.0.0.1:{servers.free_port()}")
    assert done.returncode == 2
    assert "cannot be reached" in done.stderr


def test_saving_never_replaces_another_model(embedded, tiny, tmp_path):
    model = embedded.command("upload-model", tiny / "model.safetensors", "--architecture", "mlp")
    (tmp_path / "model.safetensors").write_text("mine")
    assert embedded.command("download", model.stdout.strip(), cwd=tmp_path).returncode == 2
    assert (tmp_path / "model.safetensors").read_text() == "mine"


@pytest.mark.slow
def test_a_command_with_no_service_leaves_its_work_for_serve(tiny, tmp_path):
    job = json.loads(servers.command(*CERTIFY, "--json", cwd=tiny, data=tmp_path).stdout)
    with servers.serving(data=tmp_path, api_key="") as server:
        key_file = tmp_path / "api-key"
        assert str(key_file) in server.process.stdout.readline()
        assert server.url.startswith("http://127.0.0.1:")
        for secret in (key_file, tmp_path / "signing-key.pem"):
            assert stat.S_IMODE(secret.stat().st_mode) == 0o600
        made = {"Authorization": f"Bearer {key_file.read_text()}"}
        assert httpx.get(
            f"{server.url}/v1/certificates/{job['certificate']}", headers=made
        ).is_success
        first_key = server.client.public_keys()

        worker = server.embedded_worker()
        server.process.kill()
        servers.until(lambda: not worker.is_running() or worker.status() == "zombie")

    # New keys replace the API key, and retire the signing key without forgetting it.
    key = Ed25519PrivateKey.generate()
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "new.pem").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    with servers.serving(data=tmp_path, signing_key=tmp_path / "new.pem") as server:
        assert httpx.get(f"{server.url}/v1/jobs", headers=made).status_code == 401
        assert server.client.job(job["id"]).status == "succeeded"
        listed = server.client.public_keys()
        assert first_key in listed
        assert public_pem(key.public_key()).encode() in listed


def test_half_a_cluster_is_refused(tmp_path):
    done = servers.command_in_new_process(
        "serve", data=tmp_path, database_url="postgresql://user:secret@127.0.0.1"
    )
    assert done.returncode == 2
    assert "CERTMARK_BROKER_URL" in done.stderr
    assert "secret" not in done.stderr


@pytest.mark.slow
def test_the_demo_runs_to_its_end(tmp_path):
    done = servers.command("demo", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Watermark detected" in done.stdout
    assert "opens for 'Customer B'" in done.stdout
    assert "enough to prove ownership" in (tmp_path / "certificate.report.html").read_text()
    check = "check", "certificate.json", "--public-key", "certificate.key.pem"
    assert servers.command(*check, cwd=tmp_path).returncode == 0


def test_neither_the_client_nor_the_api_loads_torch():
    modules = (
        "certmark, certmark.cli.main, certmark.serving, certmark.predictions, certmark_app.main"
    )
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "line",
    [
        "embed m --dataset d --triggers a --triggers=b",
        "certify-inputs m d --epsilon 0.1 --epsilon 0.2",
        "certify-inputs m d --epsilon 0.1 --search --no-search",
        "keys create --project a --project b",
    ],
)
def test_a_repeated_single_flag_is_refused(line, tmp_path):
    done = servers.command(*line.split(), cwd=tmp_path, data=tmp_path)
    assert (done.returncode, "is given 2 times" in done.stderr) == (2, True)
