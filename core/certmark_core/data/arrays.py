"""A data set from a pair of arrays: an `.npz`, two `.npy` files or two IDX files.

Nothing is unpickled, and no header is trusted.
"""

import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.class_numbers import Labels, labels_from_numbers, labels_from_text
from certmark_core.data.dataset import Dataset
from certmark_core.data.members import IDX_TYPES, Kind, Member
from certmark_core.data.messages import (
    Report,
    damaged,
    listed,
    quoted,
    refusing_damage,
    require_only,
    shape_text,
)
from certmark_core.data.splits import choose_split, split_words, unknown_split, words
from certmark_core.data.texts import stored_texts
from certmark_core.data.tokens import PADDING, is_text
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

_FEWEST_PIXELS = 64

# A name's role comes from the first of these that it holds, so `data_y` is labels.
_ROLES = (
    ("y", {"y", "label", "labels", "target", "targets"}),
    ("x", {"x", "image", "images", "img", "imgs", "input", "inputs", "features", "triggers"}),
    ("x", {"data", "samples"}),
)
_ENDING = re.compile(r"\.npy$|[-._]idx\d[-._]\w+$|\.idx$", re.IGNORECASE)

_OF_TOKENIZERS = ("input_ids", "attention_mask", "token_type_ids")

_HEADER_BYTES = 4096
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class _ArrayHeader:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int


def read_arrays(
    arrays: Sequence[Member], options: DatasetOptions, report: Report, *, is_packed: bool
) -> Dataset:
    """`is_packed` says that the arrays came in an archive, as those of an `.npz` do."""
    require_only(options, {"resize", "split"}, "arrays")
    named = {_ENDING.sub("", array.name): array for array in arrays}
    if ids := named.get("input_ids"):
        if doubled := [a.name for a in arrays if named[_ENDING.sub("", a.name)] is not a]:
            cause = f"Other arrays have the same names but for the ending: {listed(doubled)}."
            raise InputError("duplicate_file", cause, "Keep one of each.")
        arrays = [replace(ids, name="x"), *(named[n] for n in named if n not in _OF_TOKENIZERS)]
    inputs, labels = _pair_arrays(arrays, options.split, report)
    x_header, y_header = _read_header(inputs), _read_header(labels)
    if x_header.shape[0] != y_header.shape[0]:
        raise InputError(
            "count_mismatch",
            f"The inputs in {quoted(inputs.name)} are shaped {shape_text(x_header.shape)} and the "
            f"labels in {quoted(labels.name)} {shape_text(y_header.shape)}.",
            "Give one label for each input, with both along the first axis.",
        )
    found = _read_labels(labels, y_header, report)
    x = _read_inputs(inputs, x_header, report)
    if ids:
        x = _with_padding(x, named)
    if is_text(x) or ids:
        require_only(options, {"split"}, "texts")
    if options.resize:
        from certmark_core.data.pixels import resize_rows

        x = resize_rows(x, options.resize, report)
    format = "npz" if is_packed and inputs.kind is Kind.NPY else inputs.kind.value
    return Dataset.of(format, x, found, report)


def _read_labels(member: Member, header: _ArrayHeader, report: Report) -> Labels:
    def place(row: int) -> str:
        return f"Row {row} of {quoted(member.name)}"

    values = _read_array(member, header, header.dtype)
    if values.dtype.kind not in "US":
        return labels_from_numbers(values, place, report)
    if values.size != len(values):
        cause = f"The labels in {quoted(member.name)} are shaped {shape_text(values.shape)}."
        raise InputError("bad_label", cause, "Give one label for each input.")
    with refusing_damage(member.name):
        cells = [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in values.flat]
    return labels_from_text([cell.strip() for cell in cells], place, report)


def _read_inputs(member: Member, header: _ArrayHeader, report: Report) -> NDArray[Any]:
    if header.dtype.kind in "US":
        return _read_texts(member, header)
    x = _read_array(member, header, np.dtype(np.uint8 if header.dtype == np.uint8 else np.float32))
    x = x.reshape(-1, 1) if x.ndim == 1 else x
    if x.dtype == np.uint8:
        if x.max() == 1 or (x.ndim == 2 and x.shape[1] < _FEWEST_PIXELS):
            report.warn(
                "uint8_not_pixels",
                "The inputs are uint8, so they are divided by 255, but they do not look like "
                "pixels from 0 to 255. Save them as float32 to have them taken as they are.",
            )
        return x
    _require_finite(x, member.name)
    if header.dtype.name != "float32":
        message = f"The {header.dtype.name} inputs were stored as float32, and not scaled."
        report.repair("converted_to_float32", message)
    return x


def _read_texts(member: Member, header: _ArrayHeader) -> NDArray[Any]:
    if len(header.shape) > 1:
        cause = f"The inputs in {quoted(member.name)} are text, shaped {shape_text(header.shape)}."
        raise InputError("not_numbers", cause, "Save an array of numbers, or one text to a row.")
    with refusing_damage(member.name):
        cells = _read_array(member, header, header.dtype).tolist()
        texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    return stored_texts(texts, lambda row: f"Row {row} of {quoted(member.name)}")


def _with_padding(ids: NDArray[Any], named: Mapping[str, Member]) -> NDArray[Any]:
    """`input_ids` with PADDING wherever the tokenizer's `attention_mask` beside them is 0."""
    mask, types = (
        _read_array(named[name], _read_header(named[name]), np.dtype(np.float32))
        if name in named
        else np.full(ids.shape, usual)
        for name, usual in zip(_OF_TOKENIZERS[1:], (1, 0), strict=True)
    )
    if mask.shape != ids.shape or not np.isin(mask, (0, 1)).all() or types.any():
        raise InputError(
            "bad_token_ids",
            "`attention_mask` is not a 0 or 1 for each id, or `token_type_ids` are not all 0.",
            "Save what the tokenizer gives for single texts, with `padding=True`.",
        )
    return np.where(mask == 1, ids, np.float32(PADDING))


def _require_finite(x: NDArray[Any], name: str) -> None:
    rows = x.reshape(len(x), -1)
    finite = np.isfinite(rows.min(axis=1)) & np.isfinite(rows.max(axis=1))
    if not finite.all():
        raise InputError(
            "not_finite",
            f"Row {int(finite.argmin())} of {quoted(name)} holds NaN, infinity or a number too "
            "large for float32.",
            "Remove the row, or fill in the value.",
        )


def _pair_arrays(
    arrays: Sequence[Member], split: str | None, report: Report
) -> tuple[Member, Member]:
    """The inputs and the labels. Arrays belong together when their names differ only in role."""
    parts: dict[str, dict[str, list[Member]]] = defaultdict(lambda: {"x": [], "y": []})
    for array in arrays:
        if role := _role(array):
            parts[role[1]][role[0]].append(array)
    whole = {name: part for name, part in parts.items() if part["x"] and part["y"]}
    if whole:
        part = whole["" if "" in whole and split is None else choose_split(whole, split, report)]
        pair = _only(part["x"], "x"), _only(part["y"], "y")
    else:
        pair = _lone_pair(arrays, report)
        if split is not None and not set(words(split)) & split_words(pair[0].name):
            raise unknown_split(split, [])
    report.skipped("ignored_arrays", "other arrays", [a.name for a in arrays if a not in pair])
    return pair


def _role(array: Member) -> tuple[str, str] | None:
    """`x` or `y`, and the rest of the name: `mnist/train-labels` gives `y` and `mnist_train`."""
    folder, _, name = _ENDING.sub("", array.name).rpartition("/")
    own = words(name)
    if {"name", "names"} & set(own):
        return None
    for role, marks in _ROLES:
        if marks & set(own):
            rest = [word for word in own if word not in marks and word != "data"]
            return role, "_".join([*words(folder), *rest])
    return None


def _only(arrays: Sequence[Member], usual: str) -> Member:
    exact = [a for a in arrays if _ENDING.sub("", a.name).rpartition("/")[2].lower() == usual]
    if len(exact or arrays) != 1:
        raise _unclear(arrays)
    return (exact or arrays)[0]


def _lone_pair(arrays: Sequence[Member], report: Report) -> tuple[Member, Member]:
    """Two arrays whose names do not pair up, such as `arr_0` and `arr_1`."""
    if len(arrays) != 2:
        raise _unclear(arrays)
    first, second = arrays
    if len(split_words(first.name) ^ split_words(second.name)) > 1:
        raise _unclear(arrays)
    roles = {array: role[0] for array in arrays if (role := _role(array))}
    pairs = [
        (x, y)
        for x, y in ((first, second), (second, first))
        if roles.get(x) != "y"
        and roles.get(y) != "x"
        and (roles.get(y) == "y" or (not roles and _is_list_for(y, x)))
    ]
    if len(pairs) != 1:
        raise _unclear(arrays)
    x, y = pairs[0]
    report.repair(
        "arrays_paired", f"Read {quoted(x.name)} as inputs and {quoted(y.name)} as labels."
    )
    return x, y


def _is_list_for(labels: Member, inputs: Member) -> bool:
    """Whether shapes alone tell them apart: class numbers or one-hot rows beside larger inputs."""
    return len(_read_header(labels).shape) < min(3, len(_read_header(inputs).shape))


def _unclear(arrays: Sequence[Member]) -> InputError:
    names = listed(array.name for array in arrays)
    return InputError(
        "unclear_arrays",
        f"The only array is {names}, and a data set needs inputs and labels."
        if len(arrays) == 1
        else f"It is not clear which of {names} are the inputs and which their labels.",
        "Save them with `np.savez(file, x=inputs, y=labels)`, or upload `x.npy` and `y.npy`.",
    )


def _read_header(member: Member) -> _ArrayHeader:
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
        shape = shape_text(header.shape) if header.shape else "a single number"
        raise InputError(
            "no_data",
            f"{quoted(member.name)} holds no rows: its shape is {shape}.",
            "Save one row for each input.",
        )
    limits.ROWS.require(header.shape[0], quoted(member.name))
    stored_bytes = math.prod(header.shape) * (1 if header.dtype == np.uint8 else 4)
    limits.DATA_BYTES.require(stored_bytes, quoted(member.name))
    return header


def _read_array(member: Member, header: _ArrayHeader, dtype: np.dtype[Any]) -> NDArray[Any]:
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


def _npy_header(head: io.BytesIO) -> _ArrayHeader:
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it does not start as a `.npy` file does")
    if np.lib.format.read_magic(head) == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(head)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(head)
    return _ArrayHeader(shape, dtype, fortran_order, head.tell())


def _idx_header(head: io.BytesIO) -> _ArrayHeader:
    code, axes = struct.unpack(">2xBB", head.read(4))
    shape = struct.unpack(f">{axes}I", head.read(4 * axes))
    return _ArrayHeader(shape, np.dtype(IDX_TYPES[code]), False, head.tell())
