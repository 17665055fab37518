"""Time and peak memory of reading n and 10n images, from a zip and from a tar.gz.

Each reading runs in a fresh process. Its memory is the peak resident size above that before it.
"""

import io
import json
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile

COUNT = 1_000
SIDE = 64
CLASSES = 10


def _pngs(count: int) -> list[bytes]:
    """Blocks of random colour. A few hundred different files are enough to defeat gzip's window."""
    rng = np.random.default_rng(0)
    files = []
    for _ in range(200):
        blocks = rng.integers(0, 256, (SIDE // 2, SIDE // 2, 3), dtype=np.uint8)
        Image.fromarray(blocks.repeat(2, 0).repeat(2, 1)).save(buffer := io.BytesIO(), "PNG")
        files.append(buffer.getvalue())
    return [files[n % len(files)] for n in range(count)]


def _write(path: Path, count: int) -> None:
    # The classes alternate, so the order stored is not the order of the rows.
    files = {f"{n % CLASSES}/{n}.png": png for n, png in enumerate(_pngs(count))}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            for name, png in files.items():
                packed.writestr(name, png)
        return
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, png in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(png)
            archive.addfile(info, io.BytesIO(png))


def peak_bytes() -> int:
    # On Linux, ru_maxrss starts from the parent's size. VmHWM is this program's own.
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _read(path: Path) -> dict[str, float]:
    baseline, start = peak_bytes(), time.perf_counter()
    dataset = read_dataset([NamedFile(path.name, path)], DatasetOptions())
    return {
        "images": len(dataset),
        "seconds": time.perf_counter() - start,
        "pixels_mb": dataset.x.nbytes / 1e6,
        "memory_mb": (peak_bytes() - baseline) / 1e6,
    }


def measure() -> dict[str, dict[str, object]]:
    results: dict[str, dict[str, object]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for format in ("zip", "tar.gz"):
            path = Path(folder) / f"images.{format}"
            runs = []
            for count in (COUNT, 10 * COUNT):
                _write(path, count)
                runs.append(json.loads(subprocess.check_output([sys.executable, __file__, path])))
            small, large = runs
            results[format] = {
                "small": small,
                "large": large,
                "time_ratio": large["seconds"] / small["seconds"],
                "memory_over_pixels": large["memory_mb"] / large["pixels_mb"],
            }
    return results


if __name__ == "__main__":
    print(json.dumps(_read(Path(sys.argv[1])) if sys.argv[1:] else measure(), indent=2))
