"""A trigger set's inputs without their labels, for querying a suspect."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.watermark.canvas import Canvas
from certmark_core.watermark.schemes import to_image


def write_inputs(path: Path, canvas: Canvas, x: NDArray[Any]) -> None:
    """A zip of `inputs.npy`, a PNG of each input that is pixels, and `answers.csv` to fill in."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("inputs.npy", "w", force_zip64=True) as member:
            np.save(member, x)
        archive.writestr("answers.csv", "id,label\n" + "".join(f"{i},\n" for i in range(len(x))))
        if canvas.as_pixels and canvas.picture:
            for row, picture in enumerate(canvas.unit(x)):
                with archive.open(f"images/{row}.png", "w") as member:
                    to_image(picture).save(member, "PNG")
