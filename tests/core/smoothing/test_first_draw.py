import subprocess
import sys

import numpy as np
import pytest

from certmark_core.noise.gaussian import Gaussian
from certmark_core.smoothing import sampler

FIRST_DRAW = """
import sys
import numpy as np
from certmark_core.noise.families import FAMILIES
from certmark_core.smoothing import sampler
assert not {"torch", "numba"} & sys.modules.keys()
noise = FAMILIES["gaussian"](1.0, 2, 9000)
sampler.fill(noise, sampler.generator(5, "test", 0), x := np.empty(9000))
assert "numba.np.linalg" not in sys.modules
print(x.sum())
"""


@pytest.mark.slow
def test_a_fresh_process_draws_the_same_from_numbas_cache_without_its_compiler():
    sampler.fill(Gaussian(1.0, 2, 9000), sampler.generator(5, "test", 0), drawn := np.empty(9000))
    assert float(subprocess.check_output([sys.executable, "-c", FIRST_DRAW])) == drawn.sum()
