"""Unpickle what `torch.save` wrote, without running any of it.

PyTorch's `weights_only` loader does the work. The pickle is listed first, as opcodes, to name
what it asks for and to hold it to a shorter list than PyTorch's own, which has constructors that
allocate any amount of memory. It then has a `DryRun`.
"""

import io
import math
import pickletools
import re
import tarfile
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import torch

from certmark_core.data.messages import listing, printable, refusing_damage
from certmark_core.graph.refusals import require_within
from certmark_core.models.formats import (
    EXPORT_LINES,
    MAX_INDEX_BYTES,
    OLD_CHECKPOINT,
    ZIP_START,
    record_fault,
    runs_code,
)
from certmark_core.models.weights.plain_pickle import DryRun, Storage
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

MAX_UNPACKED_BYTES = 8 * 2**30
# Before PyTorch 1.6: so many pickles in a row, the first a magic number, and then the tensors.
_OLD_PICKLES = 5

_SAVE_WEIGHTS = 'Save the weights alone, with `torch.save(model.state_dict(), "weights.pt")`.'

_TENSOR_PARTS = re.compile(
    r"collections\.(OrderedDict|Counter)|builtins\.(set|complex)|_codecs\.encode"
    r"|torch\._utils\._rebuild_(tensor(_v2)?|parameter(_with_state)?)"
    r"|torch(\.cuda)?\.(Double|Float|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Storage"
    r"|torch\.(Size|device|bool|u?int\d+|b?float\d+)"
)
_QUANTISED_PARTS = re.compile(
    r"torch\.(_utils\._rebuild_qtensor|(QU?Int8|ComplexFloat|ComplexDouble)Storage|qu?int8|per_(tensor|channel)_affine)"
)


class _Skipped:
    """Stands in for a harmless object that holds no weights, and drops what it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_SKIPPED = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "dict list tuple int long float str unicode range xrange slice frozenset bytes",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "torch.torch_version": "TorchVersion",
}
_STAND_INS: dict[str, Any] = {
    **{f"{module}.{name}": _Skipped for module, line in _SKIPPED.items() for name in line.split()},
    "collections.defaultdict": lambda _factory=None, *content: dict(*content),
    "lightning.fabric.utilities.data.AttributeDict": OrderedDict,
    "lightning.pytorch.utilities.parsing.AttributeDict": OrderedDict,
    "lightning_fabric.utilities.data.AttributeDict": OrderedDict,
    "pytorch_lightning.utilities.parsing.AttributeDict": OrderedDict,
}
# PyTorch keeps one allow-list for the whole process.
_ALLOW_LIST = threading.Lock()


class Checkpoint(NamedTuple):
    """`content` has a placeholder for each NumPy value, path and the like.

    `numbers` counts the elements of all its tensors, those that placeholders dropped included.
    """

    content: object
    numbers: int


def load_checkpoint(
    file: NamedFile,
    *,
    through: Callable[[BinaryIO], Any] = lambda stream: stream,
    takes_quantised: bool = False,
) -> Checkpoint:
    """PyTorch reads the file `through` a wrapper. `takes_quantised` admits complex tensors too."""
    # PyTorch wraps the reason for a failure in advice to load the file unsafely.
    with refusing_damage(file.name, is_wrapped=True), file.path.open("rb") as stream:
        zipped = stream.read(4) == ZIP_START
        stream.seek(0)
        pickled = _in_zip(stream) if zipped else _in_old_format(file, stream)
        opcodes = io.BytesIO(pickled)
        wanted = {name for _ in range(1 if zipped else _OLD_PICKLES) for name in _globals(opcodes)}
        if takes_quantised:
            wanted = {name for name in wanted if not _QUANTISED_PARTS.fullmatch(name)}
        _refuse_code(file, wanted)
        stream.seek(0)
        storages = _dry_run_zip(stream, pickled) if zipped else _dry_run_old_format(file, pickled)
        stream.seek(0)
        shapes = (shape for each in storages.values() for _, shape, _ in each.layouts)
        return Checkpoint(_unpickle(through(stream)), sum(map(math.prod, shapes)))


def _in_zip(stream: BinaryIO) -> bytes:
    """Its pickle."""
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        require_within(
            sum(record.file_size for record in records), MAX_UNPACKED_BYTES, "unpacked bytes"
        )
        [pickled] = [record for record in records if record.filename.endswith("/data.pkl")]
        require_within(pickled.file_size, MAX_INDEX_BYTES, "bytes of pickle beside its tensors")
        if fault := next(filter(None, map(record_fault, records)), None):
            raise ValueError(f"one of its records {fault}")
        with archive.open(pickled) as member:
            content = member.read(pickled.file_size)
        # PyTorch does not compare the checksums, and would read a flipped bit as a weight.
        if broken := archive.testzip():
            raise ValueError(f"{broken} fails its checksum")
    return content


def _in_old_format(file: NamedFile, stream: BinaryIO) -> bytes:
    """The start of the file, which holds its pickles."""
    pickles = stream.read(MAX_INDEX_BYTES)
    if OLD_CHECKPOINT.to_bytes(10, "little") not in pickles[:32]:
        raise InputError(
            "unsafe_file",
            f"{printable(file.name)} is a pickle that torch.save did not write, and loading it "
            "could run code from the file.",
            f"{_SAVE_WEIGHTS} {EXPORT_LINES}",
        )
    return pickles


def _globals(stream: BinaryIO) -> set[str]:
    """Every class and function that the next pickle names."""
    names = set()
    for opcode, argument, position in pickletools.genops(stream):
        if opcode.name == "PROTO" and argument in (4, 5):
            raise InputError(
                "unsafe_file",
                f"The checkpoint uses pickle protocol {argument}, which PyTorch cannot load "
                "without running code from the file.",
                f"{_SAVE_WEIGHTS} Leave `pickle_protocol` at its default.",
            )
        # Python makes room for every number up to the one under which an object is noted.
        if opcode.name.endswith("PUT") and int(argument or 0) > (position or 0):
            raise ValueError("its pickle numbers more objects than it has")
        if opcode.name in ("GLOBAL", "INST"):
            names.add(str(argument).replace(" ", ".").replace("__builtin__.", "builtins."))
    return names


def _refuse_code(file: NamedFile, wanted: set[str]) -> None:
    foreign = sorted(n for n in wanted if n not in _STAND_INS and not _TENSOR_PARTS.fullmatch(n))
    if any(name.startswith("torch.nn.modules.") for name in foreign):
        raise runs_code(file.name, f"a pickled module (it names {listing(foreign, 3)})")
    if any(re.match(r"torch\._utils\._rebuild_(qtensor|sparse|meta)", name) for name in foreign):
        raise InputError(
            "unsupported_tensor",
            f"{printable(file.name)} holds quantised, sparse or meta tensors.",
            "To be run, the weights must be dense floating-point tensors, as before quantisation.",
        )
    if foreign:
        raise InputError(
            "unsafe_file",
            f"Loading {printable(file.name)} would run code that it names: {listing(foreign)}.",
            f"{_SAVE_WEIGHTS} {EXPORT_LINES}",
        )


def _dry_run_zip(stream: BinaryIO, pickled: bytes) -> dict[str, Storage]:
    # The two libraries look for a record in different ways.
    if torch._C.PyTorchFileReader(stream).get_record("data.pkl") != pickled:
        raise ValueError("PyTorch finds another pickle in it")
    (run := DryRun(io.BytesIO(pickled))).load()
    return run.storages


def _dry_run_old_format(file: NamedFile, pickled: bytes) -> dict[str, Storage]:
    """PyTorch allocates each storage that is named, and fills those that the last pickle lists."""
    stream = io.BytesIO(pickled)
    storages: dict[str, Storage] = {}
    for _ in range(_OLD_PICKLES):
        last = (run := DryRun(stream)).load()
        storages |= run.storages
    if sum(storage.nbytes for storage in storages.values()) > file.path.stat().st_size:
        raise ValueError("its tensors are larger than the file")
    if type(last) is not list or storages.keys() - last:
        raise ValueError("it holds no values for one of its tensors")
    if tarfile.is_tarfile(file.path):
        raise ValueError("it is a tar archive too, which PyTorch would try first")
    return storages


def _unpickle(stream: BinaryIO) -> object:
    allowed: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
    with _ALLOW_LIST, torch.serialization.safe_globals(allowed):
        return torch.load(stream, map_location="cpu", weights_only=True)
