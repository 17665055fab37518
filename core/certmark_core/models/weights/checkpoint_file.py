"""Unpickle what `torch.save` wrote, without running any of it.

PyTorch's `weights_only` loader does the work. The pickle is listed first, as opcodes, to name
what it asks for and to hold it to a shorter list than PyTorch's own, which has constructors that
allocate any amount of memory.
"""

import io
import pickletools
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO

import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

MAX_UNPACKED_BYTES = 8 * 2**30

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
_MAKES_TENSORS = re.compile(r"empty|set_|detach|lift_fresh|_empty_\w*affine_quantized")


class _Skipped:
    """Stands in for a harmless object that holds no weights, and drops what it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_SKIPPED = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "dict list tuple int long float range slice frozenset bytes",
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


def load_checkpoint(
    file: NamedFile,
    *,
    through: Callable[[BinaryIO], Any] = lambda stream: stream,
    takes_quantised: bool = False,
) -> object:
    """The file's content, with a placeholder for each NumPy value, path and the like.

    PyTorch reads the file `through` a wrapper. `takes_quantised` admits complex tensors too.
    """
    # PyTorch wraps the reason for a failure in advice to load the file unsafely.
    with refusing_damage(file.name, is_wrapped=True), file.path.open("rb") as stream:
        zipped = stream.read(4) == ZIP_START
        stream.seek(0)
        wanted = _list_zip(stream) if zipped else _list_old_format(file, stream)
        if takes_quantised:
            wanted = {name for name in wanted if not _QUANTISED_PARTS.fullmatch(name)}
        _refuse_code(file, wanted)
        stream.seek(0)
        return _unpickle(through(stream), None if zipped else file.path.stat().st_size)


def _list_zip(stream: BinaryIO) -> set[str]:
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
            wanted = _globals(io.BytesIO(member.read(pickled.file_size)))
        # PyTorch does not compare the checksums, and would read a flipped bit as a weight.
        if broken := archive.testzip():
            raise ValueError(f"{broken} fails its checksum")
    return wanted


def _list_old_format(file: NamedFile, stream: BinaryIO) -> set[str]:
    """Before PyTorch 1.6: five pickles in a row, the first a magic number, then the tensors."""
    pickles = io.BytesIO(stream.read(MAX_INDEX_BYTES))
    if OLD_CHECKPOINT.to_bytes(10, "little") not in pickles.getbuffer()[:32].tobytes():
        raise InputError(
            "unsafe_file",
            f"{printable(file.name)} is a pickle that torch.save did not write, and loading it "
            "could run code from the file.",
            f"{_SAVE_WEIGHTS} {EXPORT_LINES}",
        )
    return {name for _ in range(5) for name in _globals(pickles)}


def _globals(stream: BinaryIO) -> set[str]:
    """Every class and function that the next pickle names."""
    names = set()
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "PROTO" and argument in (4, 5):
            raise InputError(
                "unsafe_file",
                f"The checkpoint uses pickle protocol {argument}, which PyTorch cannot load "
                "without running code from the file.",
                f"{_SAVE_WEIGHTS} Leave `pickle_protocol` at its default.",
            )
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


class _Unread(TorchDispatchMode):
    """Lets a pickle make tensors, and look into none.

    The old format fills its storages last, so an offset that is taken from one is anything at all.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would otherwise take seconds to import its compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _MAKES_TENSORS.fullmatch(func.overloadpacket.__name__):
            raise ValueError("it reads a tensor before that has its values")
        return func(*args, **kwargs or {})


def _unpickle(stream: BinaryIO, old_format_bytes: int | None) -> object:
    sizes: list[tuple[torch.UntypedStorage, int]] = []
    spent = 0

    def on_cpu(storage: Any, _device: str) -> Any:
        # The old format allocates each storage here, and fills it later if the file has its bytes.
        nonlocal spent
        if old_format_bytes is not None:
            spent += storage.nbytes()
            if spent > old_format_bytes:
                raise ValueError("its tensors are larger than the file")
            sizes.append((storage, storage.nbytes()))
            storage._set_from_file = partial(fill, storage)
        return storage

    def fill(storage: Any, *source: Any) -> None:
        torch.UntypedStorage._set_from_file(storage, *source)
        del storage._set_from_file

    allowed: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
    unread = nullcontext() if old_format_bytes is None else _Unread()  # type: ignore[no-untyped-call]
    with _ALLOW_LIST, torch.serialization.safe_globals(allowed), unread:
        content = torch.load(stream, map_location=on_cpu, weights_only=True)
    if any(storage.nbytes() != size for storage, size in sizes):
        raise ValueError("a tensor reaches past its data")
    if any("_set_from_file" in vars(storage) and size for storage, size in sizes):
        raise ValueError("it holds no values for one of its tensors")
    tensors = _tensors_in(content)
    # The old format can make one storage of a part of another, which would hide that they overlap.
    spans = sorted({(s.data_ptr(), s.nbytes()) for s in map(torch.Tensor.untyped_storage, tensors)})
    if any(start + size > later for (start, size), (later, _) in pairwise(spans)):
        raise ValueError("the storages of its tensors overlap")
    return content


def _tensors_in(content: object) -> list[torch.Tensor]:
    """Every tensor in a checkpoint. No attribute from the file may hide a method, as `keys`."""
    found, waiting = {}, [content]
    while waiting:
        if id(each := waiting.pop()) in found:
            continue
        found[id(each)] = each
        given = getattr(each, "__dict__", ()) if isinstance(each, torch.Tensor | dict) else ()
        if hidden := [name for name in given if hasattr(type(each), name)]:
            raise ValueError(f"it replaces {listing(hidden)} on a tensor or a dictionary")
        if isinstance(each, dict | list | tuple | set):
            waiting += each.values() if isinstance(each, dict) else each
    return [each for each in found.values() if isinstance(each, torch.Tensor)]
