"""One array from a `.npy` or IDX file. Nothing is unpickled, and no header is trusted."""

import io
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.members import IDX_TYPES, Kind, Member
from certmark_core.data.messages import damaged, quoted, shape_text
from certmark_core.schemas.errors import InputError

_HEADER_BYTES = 4096
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int


def read_header(member: Member) -> ArrayHeader:
    with member.open() as stream:
        head = io.BytesIO(stream.read(_HEADER_BYTES))
        header = _idx_header(head) if member.kind is Kind.IDX else _npy_header(head)
    if header.dtype.kind not in "biufUS" or not 0 < header.dtype.itemsize <= _CHUNK_BYTES:
        held = "pickled Python objects" if header.dtype.hasobject else f"{header.dtype.name} values"
        raise InputError(
            "not_numbers",
            f"{quoted(member.name)} holds {held}, which are never read.",
            "Save an array of plain numbers, such as `np.stack(images)`.",
        )
    if not header.shape or min(header.shape) <= 0:
        raise InputError(
            "no_data",
            f"{quoted(member.name)} holds no rows: its shape is {shape_text(header.shape)}.",
            "Save one row for each input.",
        )
    limits.ROWS.require(header.shape[0], quoted(member.name))
    stored_bytes = math.prod(header.shape) * (1 if header.dtype == np.uint8 else 4)
    limits.DATA_BYTES.require(stored_bytes, quoted(member.name))
    return header


def read_array(member: Member, header: ArrayHeader, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array as `dtype`, converted a piece at a time so that it is held only once."""
    count = math.prod(header.shape)
    limits.DATA_BYTES.require(count * dtype.itemsize, quoted(member.name))
    with member.open() as stream, np.errstate(over="ignore", invalid="ignore"):
        array = np.empty(header.shape, dtype)
        target = array.T.flat if header.fortran_order else array.reshape(-1)
        stream.read(header.offset)
        step = _CHUNK_BYTES // header.dtype.itemsize
        for start in range(0, count, step):
            size = min(step, count - start)
            piece = stream.read(size * header.dtype.itemsize)
            if len(piece) < size * header.dtype.itemsize:
                raise damaged(member.name, f"it is too short for {shape_text(header.shape)} values")
            target[start : start + size] = np.frombuffer(piece, header.dtype)
        # Reading to the end is also what makes zip and gzip compare their checksums.
        if stream.read(1):
            raise damaged(member.name, f"it goes on after its {shape_text(header.shape)} values")
    return array


def _npy_header(head: io.BytesIO) -> ArrayHeader:
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it does not start as a `.npy` file does")
    version = np.lib.format.read_magic(head)
    if version == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(head)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(head)
    return ArrayHeader(shape, dtype, fortran_order, head.tell())


def _idx_header(head: io.BytesIO) -> ArrayHeader:
    code, axes = struct.unpack(">2xBB", head.read(4))
    shape = struct.unpack(f">{axes}I", head.read(4 * axes))
    return ArrayHeader(shape, np.dtype(IDX_TYPES[code]), False, head.tell())
