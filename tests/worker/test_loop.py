import subprocess
import sys

import pytest

A_COLD_CERTIFY = """
import sys
import certmark_worker.loop
from certmark_core.jobs.certify_watermark import _method
from certmark_core.jobs.protocol import load_job

_method(load_job({"kind": "certify_watermark", "model": "m", "triggers": "t"})[0])
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_worker_that_draws_noise_imports_nothing_of_other_jobs_or_of_a_cluster():
    done = subprocess.run([sys.executable, "-c", A_COLD_CERTIFY], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    core = ("training", "bounds", "robustness", "watermark.removal", "watermark.approximation")

    assert "certmark_core.jobs.certify_watermark.sampling" in loaded, done.stderr
    assert not loaded & {f"certmark_core.{name}" for name in core}
    assert not loaded & {"alembic", "celery", "obstore", "psycopg"}
