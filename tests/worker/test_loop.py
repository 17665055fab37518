import subprocess
import sys

import pytest

# The switches belong to the process, so they are tried in one of its own.
ON_A_GPU = """
import torch
from unittest.mock import patch
from certmark_worker.loop import usable_devices

with patch("torch.cuda.is_available", return_value=True):
    assert usable_devices("auto") == ("cuda", "cpu")
torch.export.export(torch.nn.Conv2d(1, 1, 1), (torch.zeros(2, 1, 2, 2),))
with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
    pass
print(torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision())
"""


@pytest.mark.slow
def test_a_gpu_worker_turns_tf32_off_and_can_still_read_and_train():
    done = subprocess.run([sys.executable, "-c", ON_A_GPU], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "highest"], done.stderr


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
