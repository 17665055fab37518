import subprocess
import sys

# The switches belong to the process, so they are tried in one of its own.
ON_A_GPU = """
import torch
from unittest.mock import patch
from certmark_worker.devices import usable_devices

with patch("torch.cuda.is_available", return_value=True):
    assert usable_devices("auto") == ("cuda", "cpu")
torch.export.export(torch.nn.Conv2d(1, 1, 1), (torch.zeros(2, 1, 2, 2),))
with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
    pass
print(torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision())
"""


def test_a_gpu_worker_turns_tf32_off_and_can_still_read_and_train():
    done = subprocess.run([sys.executable, "-c", ON_A_GPU], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "highest"], done.stderr
