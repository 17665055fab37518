"""How inputs are prepared for a suspect."""

import numpy as np
import pytest

from certmark_core.jobs.querying import Sending


@pytest.mark.parametrize("stored", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_flat_suspect_gets_an_image_scaled_by_channel(stored):
    x = np.random.default_rng(0).random((2, 3, 4, 5), "f")
    mean, std = np.float32([0.1, 0.2, 0.3]), np.float32([1, 2, 4])

    sending = Sending(input_shape=(60,), mean=mean.tolist(), std=std.tolist())

    expected = ((x - mean[:, None, None]) / std[:, None, None]).reshape(2, 60)
    np.testing.assert_array_equal(sending.prepared(x.transpose(stored)), expected)
