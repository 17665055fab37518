"""Small data files, built in memory, and the way that the service hands them to the reader."""

import io
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 5, 6, 3), dtype=np.uint8)
GREY = COLOUR[..., 0].copy()
LABELS = np.array([2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2])


def read(files, **options):
    """Read `{the user's name: content}` from paths whose names say nothing."""
    with tempfile.TemporaryDirectory() as folder:
        named = [NamedFile(name, Path(folder) / str(n)) for n, name in enumerate(files)]
        for file in named:
            content = files[file.name]
            file.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(named, DatasetOptions(**options))


def refused(files, code, *words, **options):
    with pytest.raises(InputError) as refusal:
        read(files, **options)
    message = str(refusal.value)
    assert refusal.value.code == code, message
    assert all(word in message for word in words), message


def codes(notices):
    return {notice.code for notice in notices}


def assert_holds(dataset, x, y):
    np.testing.assert_array_equal(dataset.x, x, strict=True)
    np.testing.assert_array_equal(dataset.y, np.array(y, np.int64), strict=True)
    assert (dataset.info.count, *dataset.info.shape) == x.shape


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def idx(array):
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def image_file(image, format="PNG", **settings):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            info = name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name)
            archive.writestr(info, content, compression)
    return buffer.getvalue()


def tarred(files, compression="gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def in_folders(images, classes, root=""):
    pairs = enumerate(zip(images, classes, strict=True))
    return {f"{root}{name}/{n:02}.png": image_file(image) for n, (image, name) in pairs}
