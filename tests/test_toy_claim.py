"""A new certificate needs only its own files, and an entry among the jobs and the claims."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import servers
from support.extending import extended_copy

pytestmark = pytest.mark.slow

JOBS, CLAIMS = "core/certmark_core/schemas/jobs.py", "core/certmark_core/claims/registry.py"
LINES = [
    (JOBS, "import Inspect, Recheck", "from certmark_core.schemas.size import CertifySize"),
    (JOBS, "| Recheck", "    | CertifySize"),
    (CLAIMS, "import WatermarkClaim", "from certmark_core.claims.size import SizeClaim"),
    (CLAIMS, " EvidenceClaim(),", "    SizeClaim(),"),
]
POLICY = """\
[model]
architecture = "mlp"

[[check]]
kind = "certify_size"
require = { most = 15 }
"""


def test_a_toy_claim_is_signed_gated_reported_and_checked(tmp_path):
    path = f"PYTHONPATH={extended_copy(tmp_path / 'source', 'claim', LINES)}"
    weights = {"fc1.weight": np.ones((3, 4), np.float32), "fc1.bias": np.ones(3, np.float32)}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "policy.toml").write_text(POLICY)
    offline = "certmark check certificates/check-1.json --public-key key.pem"

    with servers.serving(under=["env", path], data=tmp_path / "data") as server:
        (tmp_path / "key.pem").write_bytes(server.client.public_keys())
        key = server.operate("keys", "create", "gate", "--role", "pipeline")
        script = f"""
            export {path}
            certmark gate policy.toml model.safetensors --markdown summary.md
            {offline} --model model.safetensors
            certmark certify-size model.safetensors --architecture mlp --require-most 14 || echo $?
        """
        said = servers.shell(script, tmp_path, url=server.url, api_key=key)
        owners = [job["result"]["note"] for job in server.http.get("/v1/jobs").json()["items"]]

    assert said.count("The model has 15 weights.") == 3
    assert "NOTHING" not in said
    assert "checked: the verdict follows from the count" in said
    assert said.endswith("\n1\n")
    assert "Verdict: fail" in said
    assert "Note: None" in said
    assert owners == ["for owners"] * 2
    assert "| 15 or fewer | exactly 15 | pass |" in (tmp_path / "summary.md").read_text()
    report = (tmp_path / "certificates" / "check-1.report.html").read_text()
    assert "Size certificate" in report
    assert "The model has 15 weights." in report

    # Where the toy is not listed, the same certificate is taken for no other kind.
    refused = servers.shell(f"{offline} || echo $?", tmp_path)
    assert refused.endswith("REFUSED. It is not a certificate, but a 'urn:toy:size'.\n1\n")
