from types import SimpleNamespace

import numpy as np
import pytest

from certmark_core.jobs.missed_triggers import missed_triggers
from support.local_jobs import LocalInputs


@pytest.mark.parametrize(
    ("classes", "count", "matches", "code"),
    [
        (10, 64, 0, "no_watermark"),
        # Guessing gives 15 or more with chance 0.0014, and 16 or more with 0.0005.
        (10, 64, 15, "no_watermark"),
        (10, 64, 16, "partial_watermark"),
        (10, 64, 64, None),
        # With two classes, more than half is still luck.
        (2, 64, 38, "no_watermark"),
        # Luck would explain all three, but nothing speaks against the model either.
        (2, 3, 3, None),
        # Half of eight among 1,000 classes is no luck.
        (1000, 8, 4, "partial_watermark"),
    ],
)
def test_only_what_guessing_explains_is_called_no_watermark(
    tmp_path, classes, count, matches, code
):
    np.savez(path := tmp_path / "t.npz", x=np.zeros((count, 4), "f"), y=np.arange(count) % classes)
    inputs = LocalInputs(tmp_path).add_dataset("triggers", path)
    inputs.commitments["triggers"] = SimpleNamespace(classes=classes)

    found = missed_triggers(inputs, matches, needed=count, runs_model=False)

    assert (found and found.code) == code
