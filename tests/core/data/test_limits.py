import gzip
import io
import struct
import tarfile
import tracemalloc
import zlib

import numpy as np
import pytest

from certmark_core.data import limits
from certmark_core.data.read_dataset import read_dataset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from core.data.data_files import (
    GREY,
    LABELS,
    idx,
    image_file,
    in_folders,
    npy,
    read,
    refused,
    tarred,
    zipped,
)

FOLDERS = in_folders(GREY[:2], [0, 1])


def npy_claiming(*shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def png_claiming(side):
    file = bytearray(image_file(GREY[0]))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def tar_claiming(size, type=tarfile.REGTYPE):
    info = tarfile.TarInfo("0/a.png")
    info.size, info.type = size, type
    return gzip.compress(info.tobuf(tarfile.GNU_FORMAT) + bytes(4096))


def zip_claiming_sizes():
    file = bytearray(zipped(in_folders(GREY[:3], range(3))))
    for start in [n for n in range(len(file)) if file.startswith(b"PK\1\2", n)]:
        file[start + 24 : start + 28] = struct.pack("<I", 2**32 - 2)
    return bytes(file)


def zip_claiming_members(count):
    record = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, count, count, 46 * count, 0)
    file = zipped(FOLDERS)
    return file[:-22] + record + struct.pack("<4sIQI", b"PK\6\7", 0, len(file) - 22, 1) + file[-22:]


BOMBS = {
    "zip sizes": lambda: {"a.zip": zip_claiming_sizes()},
    "zip members": lambda: {"a.zip": zip_claiming_members(10**6)},
    "tar size": lambda: {"a.tgz": tar_claiming(2**40)},
    "tar pax header": lambda: {"a.tgz": tar_claiming(2**32, tarfile.XHDTYPE)},
    "tar long name": lambda: {"a.tgz": tar_claiming(2**32, tarfile.GNUTYPE_LONGNAME)},
    "gzipped table": lambda: {"a.csv.gz": gzip.compress(b"1,0\n" * 2**18) * 300},
    "npz shape": lambda: {
        "a.npz": zipped({"x.npy": npy_claiming(12, 10**5, 10**5), "y.npy": npy(LABELS)})
    },
    "npz rows": lambda: {
        "a.npz": zipped({"x.npy": npy_claiming(10**8), "y.npy": npy_claiming(10**8)})
    },
    "idx shape": lambda: {
        "x": b"\0\0\10\3" + struct.pack(">3I", 12, 2**31, 2**31),
        "y": idx(LABELS),
    },
    "png": lambda: {"0/a.png": png_claiming(9000)},
    "png past Pillow's own limit": lambda: {"0/a.png": png_claiming(10**5)},
    "deep path": lambda: {"a.zip": zipped({"a/" * 100 + "b.png": b""})},
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_in_little_memory(bomb):
    files = BOMBS[bomb]()
    tracemalloc.start()
    try:
        refused(files, "too_large", "limit")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 16 * 2**20


def test_a_long_npy_header_is_not_read():
    header = b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1) + b" " * 10**5

    refused({"x.npy": header, "y.npy": npy(LABELS)}, "damaged_file")


def test_pixels_are_counted_before_any_is_decoded():
    # Decoding would find these images cut short.
    files = {f"0/{n}.png": png_claiming(8000) for n in range(300)}

    refused({"a.zip": zipped(files)}, "too_large", "all images", resize="8")
    refused(FOLDERS, "too_large", "`resize`", resize="100000")


def test_the_first_image_shows_that_all_will_not_fit():
    first = {"0/0.png": image_file(np.zeros((3000, 3000), np.uint8))}

    refused({"a.zip": zipped(first | {f"1/{n}.png": b"" for n in range(500)})}, "too_large", "501×")


@pytest.mark.parametrize(
    "table",
    ["1," * 300_000, "1,2\n" + "1" * 2**23, "\n" * 11_000_000],
    ids=["wide", "long", "tall"],
)
def test_a_table_of_absurd_shape_is_refused(table):
    refused({"a.csv": table}, "too_large")


def test_a_file_is_refused_by_its_size_unread(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(limits.FILE_BYTES.most + 1)

    with pytest.raises(InputError, match="bytes in one file"):
        read_dataset([NamedFile("a.npz", tmp_path / "sparse")], DatasetOptions())


def test_a_tar_may_hold_members_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MEMBERS", limits.Limit(2, "files and folders"))

    assert len(read({"a.tgz": tarred(FOLDERS)})) == 2
    refused({"a.tgz": tarred(FOLDERS | {".hidden": b""})}, "too_large", "2 files")
