"""Damaged files give a clear refusal or a right reading, whichever reader they reach.

Where checksums cover the data, the right reading is the undamaged one. Elsewhere a changed byte
can make another valid file, and the right reading is what an independent reader finds in it.
"""

import csv
import gzip
import io
import random
import re
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

from certmark_core.schemas.errors import InputError
from core.data.data_files import (
    COLOUR,
    GREY,
    LABELS,
    assert_holds,
    idx,
    image_file,
    in_folders,
    npy,
    npz,
    read,
    refused,
    tarred,
    zipped,
)

pytestmark = pytest.mark.filterwarnings("ignore")

TRIALS = 300
FOLDERS = in_folders(COLOUR[:4], ["ant", "ant", "bee", "cat"])
LISTED = {f"{n}.png": image_file(COLOUR[n]) for n in range(4)}
TABLE = "a,b,label\n0.5,1.25,0\n-2.5,7,0\n3.5,0.75,1\n8,9.5,2\n"
FEATURES = np.array([[0.5, 1.25], [-2.5, 7], [3.5, 0.75], [8, 9.5]], np.float32)
Y = np.array([0, 0, 1, 2])


def gzipped(data):
    return gzip.compress(data, mtime=0)


def damage(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at : at + 4] = rng.choice([bytes(4), b"\xff" * 4, rng.randbytes(4)])
        case 3:
            del data[at : at + rng.randint(1, 20)]
        case 4:
            data[at:at] = rng.randbytes(rng.randint(1, 20))
        case 5:
            data[rng.randrange(min(len(data), 128))] = rng.randrange(256)
    return bytes(data)


def survivors(files, name):
    """Each damaged `files[name]` that was read, with its reading. Refusals must be clear."""
    rng, messages = random.Random(name), []
    for _ in range(TRIALS):
        content = damage(files[name], rng)
        try:
            dataset = read(files | {name: content})
        except InputError as refusal:
            messages.append(str(refusal))
        else:
            yield content, dataset
    assert len(messages) > TRIALS // 5
    assert all(text.isprintable() and len(text) < 1000 and text.endswith(".") for text in messages)


# The first file of each upload is the one damaged.
CHECKSUMMED = {
    "npz": ({"a.npz": npz(x=COLOUR[:4], y=Y)}, COLOUR[:4]),
    "zip": ({"a.zip": zipped(FOLDERS)}, COLOUR[:4]),
    "stored zip": ({"b.zip": zipped(FOLDERS, zipfile.ZIP_STORED)}, COLOUR[:4]),
    "tar": ({"a.tar": tarred(FOLDERS, "")[:5120]}, COLOUR[:4]),
    "tar.gz": ({"a.tgz": gzipped(tarred(FOLDERS, ""))}, COLOUR[:4]),
    "tar.bz2": ({"a.tbz": tarred(FOLDERS, "bz2")}, COLOUR[:4]),
    "tar.xz": ({"a.txz": tarred(FOLDERS, "xz")}, COLOUR[:4]),
    "zip with labels": (
        {"c.zip": zipped(LISTED | {"l.csv": "0.png,0\n1.png,0\n2.png,1\n3.png,2"})},
        COLOUR[:4],
    ),
    "png": (FOLDERS, COLOUR[:4]),
    "idx.gz": ({"images.gz": gzipped(idx(GREY[:4])), "labels": idx(Y)}, GREY[:4]),
    "csv.gz": ({"a.csv.gz": gzipped(TABLE.encode())}, FEATURES),
}


@pytest.mark.parametrize("format", CHECKSUMMED)
def test_damage_under_a_checksum_never_changes_the_reading(format):
    files, x = CHECKSUMMED[format]

    assert_holds(read(files), x, Y)
    for _, dataset in survivors(files, next(iter(files))):
        assert_holds(dataset, x, Y)


def test_damaged_npy_reads_as_numpy_reads_it():
    files = {"x.npy": npy(GREY), "y.npy": npy(LABELS)}

    for content, dataset in survivors(files, "x.npy"):
        np.testing.assert_array_equal(dataset.x, np.load(io.BytesIO(content)))
    for content, dataset in survivors(files, "y.npy"):
        np.testing.assert_array_equal(dataset.y, np.load(io.BytesIO(content)))


def test_damaged_idx_gives_the_bytes_after_a_true_header():
    for content, dataset in survivors({"images": idx(GREY), "labels": idx(LABELS)}, "images"):
        assert dataset.x.shape == struct.unpack(">3I", content[4:16])
        assert dataset.x.tobytes() == content[16:]


@pytest.mark.parametrize("format", ["JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"])
def test_a_damaged_image_reads_as_pillow_shows_it(format):
    name = f"0/a.{format}"

    for content, dataset in survivors({name: image_file(COLOUR[0], format)}, name):
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        np.testing.assert_array_equal(Image.fromarray(dataset.x[0]).convert("RGB"), shown)


def data_rows(content):
    rows = csv.reader(content.decode().splitlines())
    return [row for row in rows if row and re.match(r"[\s.+-]*\d", row[0])]


def test_a_damaged_table_gives_the_numbers_that_are_written_in_it():
    for content, dataset in survivors({"a.csv": TABLE.encode()}, "a.csv"):
        rows = data_rows(content)
        written = np.array([[float(cell) for cell in row] for row in rows], np.float32)
        assert_holds(dataset, written[:, :-1], written[:, -1])


def test_a_damaged_table_of_labels_pairs_each_image_with_what_its_row_says():
    files = LISTED | {"l.csv": b"file,label\n0.png,0\n1.png,0\n2.png,1\n3.png,2\n"}

    for content, dataset in survivors(files, "l.csv"):
        rows = data_rows(content)
        assert_holds(dataset, COLOUR[[int(row[0][0]) for row in rows]], [int(r[1]) for r in rows])


def test_a_tar_cut_between_two_files_is_refused():
    refused({"a.tar": tarred(FOLDERS, "")[:3072]}, "damaged_file", "does not end")


def test_a_zip_whose_list_swallows_its_last_entry_is_refused():
    file = bytearray(zipped(FOLDERS))
    before_last = file.rindex(b"PK\1\2", 0, file.rindex(b"PK\1\2"))
    file[before_last + 32] = 200  # The length of its comment.

    refused({"a.zip": bytes(file)}, "damaged_file", "not whole")
