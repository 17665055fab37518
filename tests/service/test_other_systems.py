"""The command line with what Windows lacks taken away, against a real server."""

import subprocess
import sys

import pytest

from support import gating, servers

pytestmark = pytest.mark.slow

WITHOUT_POSIX = """
import os, signal, socket, sys, warnings
import subprocess, shutil, pathlib, tempfile  # These choose their system when they are imported.
for name in "fcntl grp pwd resource termios tty".split():
    sys.modules[name] = None
for module, names in {
    os: "fchmod fork geteuid getuid killpg nice sched_getaffinity setsid O_NOFOLLOW",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm pthread_sigmask setitimer",
    socket: "AF_UNIX",
}.items():
    for name in names.split():
        delattr(module, name)
warnings.filterwarnings("error", category=EncodingWarning, module="certmark")
from certmark.cli.main import main
main()
"""


def test_a_pipeline_needs_nothing_of_posix_and_no_utf_8(embedded, as_pipeline, owner, tmp_path):
    def run(*arguments):
        line = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_POSIX, *arguments]
        env = servers.environment(**as_pipeline) | {"PYTHONIOENCODING": "cp1252"}
        done = subprocess.run(line, env=env, cwd=tmp_path, capture_output=True, encoding="cp1252")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    policy = '[model]\narchitecture = "mlp"\n' + gating.WATERMARK_CHECK.replace('"watermark', '"水')
    (tmp_path / "policy.toml").write_text(policy, "utf-8-sig", newline="\r\n")
    model = owner / "marked.safetensors"

    assert "Verdict: pass" in run("gate", "policy.toml", model, "--markdown", "summary.md")
    assert "水" in (tmp_path / "summary.md").read_text("utf-8")

    # As Windows PowerShell saves them, with `>` and with `Out-File -Encoding utf8`.
    (tmp_path / "key.pem").write_text(run("public-key"), "utf-16", newline="\r\n")
    for encoding in ("utf-16", "utf-8-sig"):
        listed = embedded.client.revocations().decode() + "\n"
        (tmp_path / "revoked.json").write_text(listed, encoding, newline="\r\n")
        files = "--public-key", "key.pem", "--revocations", "revoked.json", "--model", model
        assert "checked: not listed" in run("check", "certificates/check-1.json", *files)
