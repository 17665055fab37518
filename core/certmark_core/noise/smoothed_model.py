"""The smoothed model that a smoothing certificate is about, for use around a deployed model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class SmoothedModel:
    """A vote of `model` over noisy copies of an input: PREDICT, of Cohen et al. 2019.

    `model` takes a float32 batch of inputs before normalisation, and gives a row of class scores
    or a whole-numbered class for each. `noise_std` must be the certificate's. Whoever can predict
    `rng` can steer the vote, so seed it only in tests.
    """

    model: Callable[[NDArray[np.float32]], ArrayLike]
    noise_std: float
    samples: int = 100
    alpha: float = 0.001
    batch_size: int = 100
    rng: np.random.Generator | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (0 < self.noise_std < math.inf and 0 < self.alpha < 1 and self.batch_size >= 1):
            raise ValueError("`noise_std` and `batch_size` must be positive, and `alpha` in (0, 1)")
        if self.samples < (least := math.ceil(math.log2(2 / self.alpha))):
            raise ValueError(f"at this `alpha`, every vote of under {least} `samples` abstains")

    def predict(self, x: ArrayLike) -> int | None:
        """The class of one input, which has no batch axis, or None if the vote is too close.

        The chance that it gives a class other than the smoothed model's is at most `alpha`.
        """
        x, rng = np.asarray(x), self.rng or np.random.default_rng()
        if x.dtype == np.uint8:
            raise ValueError("noise is added to pixels that run from 0 to 1, so divide them by 255")
        votes = []
        for done in range(0, self.samples, self.batch_size):
            shape = (min(self.batch_size, self.samples - done), *x.shape)
            noisy = x.astype(np.float64) + self.noise_std * rng.standard_normal(shape)
            votes.append(_classes(np.asarray(self.model(noisy.astype(np.float32))), len(noisy)))
        classes, counts = np.unique(np.concatenate(votes), return_counts=True)
        second, first = np.sort([0, 0, *counts])[-2:]
        # The two-sided binomial test of the best class against the next.
        if not first or 2 * scipy.special.bdtr(second, first + second, 0.5) > self.alpha:
            return None
        return int(classes[counts.argmax()])


def _classes(outputs: NDArray[Any], rows: int) -> NDArray[Any]:
    """A row of scores with a NaN in it gives no vote."""
    if outputs.shape in ((rows,), (rows, 1)) and outputs.dtype.kind in "biu":
        return outputs.ravel()
    if outputs.ndim != 2 or len(outputs) != rows or outputs.shape[1] < 2:
        raise ValueError(
            f"for {rows} inputs the model gave the shape {outputs.shape}; it must give a score for "
            "each class, or each input's class, as `probability > 0.5` does for a single output"
        )
    return np.asarray(outputs[~np.isnan(outputs).any(1)].argmax(1))
