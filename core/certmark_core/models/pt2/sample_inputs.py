"""Check the pickle of example inputs in a `.pt2` file, without unpickling it.

We have no use for the examples. But `torch.export.load` unpickles them, with no restriction if its
safe loader fails, so a pickle that runs code could change the model as it is loaded. The listing
of a checkpoint is not enough here: it relies on that safe loader to refuse unusual opcodes.
"""

import io
import pickletools
import re
import zipfile
from dataclasses import dataclass
from typing import Any

from certmark_core.data.messages import printable
from certmark_core.graph.refusals import require_within
from certmark_core.models.pt2.generated_code import require_quotable
from certmark_core.models.pt2.pt2_archive import (
    MAX_UNPACKED_BYTES,
    Archive,
    disagreement,
    record_name,
    unsupported,
)
from certmark_core.schemas.errors import InputError

MAX_PICKLE_BYTES = 2**20

_MEMBERS = re.compile(
    r"data\.pkl|data/\d+|byteorder|version|\.format_version|\.storage_alignment"
    r"|\.data/(version|serialization_id)"
)
# What `torch._dynamo.mark_dynamic` leaves on a tensor: the one object that is given a state.
_SIZE_RANGE = "torch._dynamo.decorators _DimRange"
_GLOBALS = re.compile(
    r"collections OrderedDict|(__builtin__|builtins) set|torch (Size|Tensor|\w+Storage)"
    r"|torch\._utils _rebuild_(tensor_v2|parameter)|torch\._tensor _rebuild_from_type_v2"
    rf"|{re.escape(_SIZE_RANGE)}"
)
_DATA_OPCODES = re.compile(
    r"PROTO|STOP|NONE|NEW(TRUE|FALSE)|BININT[12]?|LONG1|BINFLOAT|BINPERSID|REDUCE|TUPLE[123]?"
    r"|EMPTY_(TUPLE|LIST|DICT|SET)|APPENDS?|SETITEMS?|ADDITEMS"
)


@dataclass(frozen=True)
class _Global:
    """A class or function on the pickle's stack, as `module name`."""

    name: str


_MARK, _NEW_SIZE_RANGE = object(), object()


def require_plain_samples(archive: Archive) -> None:
    """Refuse examples that are anything but tensors, numbers and text in plain containers."""
    content = archive.read("data/sample_inputs/model.pt", MAX_UNPACKED_BYTES)
    if not content:
        return
    stream = io.BytesIO(content)
    if not zipfile.is_zipfile(stream):
        raise _not_plain("is a bare pickle")
    with zipfile.ZipFile(stream) as zipped:
        members = {record_name(member): member for member in zipped.infolist()}
        if fault := disagreement(zipped):
            raise _not_plain(fault)
        if other := [name for name in members if not _MEMBERS.fullmatch(name)]:
            raise _not_plain(f"holds {printable(other[0])}")
        size = members["data.pkl"].file_size
        require_within(size, MAX_PICKLE_BYTES, "bytes of pickle beside its example inputs")
        with zipped.open(members["data.pkl"]) as pickled:
            opcodes = list(pickletools.genops(pickled.read(size)))
    _require_whole_frames(opcodes)
    stack: list[object] = []
    memo: dict[int, object] = {}
    for opcode, argument, _ in opcodes:
        _step(opcode, argument, stack, memo)


def _require_whole_frames(opcodes: list[Any]) -> None:
    """Python skips bytes where an opcode crosses the end of a frame, and so reads other opcodes."""
    boundaries = {position for _, _, position in opcodes} | {opcodes[-1][2] + 1}
    end = 0
    for opcode, length, position in opcodes:
        if opcode.name == "FRAME":
            nested, end = position < end, position + 9 + length
            if nested or end not in boundaries:
                raise _not_plain("has a pickle with broken frames")


def _step(
    opcode: pickletools.OpcodeInfo, argument: Any, stack: list[object], memo: dict[int, object]
) -> None:
    """Follow one opcode. The stack holds text and globals, and None for any other value."""
    match opcode.name:
        case "FRAME":
            pass
        case "MARK":
            stack.append(_MARK)
        case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        case "BINGET" | "LONG_BINGET":
            stack.append(memo[argument])
        case "BINUNICODE" | "SHORT_BINUNICODE":
            # The keys of a dictionary are pasted into the code that checks the inputs.
            require_quotable(argument)
            stack.append(argument)
        case "GLOBAL":
            stack.append(_allowed(argument))
        case "STACK_GLOBAL":
            stack[-2:] = [_allowed(f"{stack[-2]} {stack[-1]}")]
        case "NEWOBJ" if stack[-2] == _Global(_SIZE_RANGE):
            stack[-2:] = [_NEW_SIZE_RANGE]
        case "BUILD" if stack[-2] is _NEW_SIZE_RANGE:
            stack.pop()
        case name if _DATA_OPCODES.fullmatch(name):
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                while stack.pop() is not _MARK:
                    pass
                taken = taken[: taken.index(pickletools.markobject)]
            for _ in taken:
                stack.pop()
            stack += [None] * len(opcode.stack_after)
        case name:
            raise _not_plain(f"uses the pickle opcode {name}")


def _allowed(name: str) -> _Global:
    if not _GLOBALS.fullmatch(name):
        raise _not_plain(f"names {printable(name.replace(' ', '.'))}")
    return _Global(name)


def _not_plain(fault: str) -> InputError:
    return unsupported(
        f"The file of example inputs {fault}, so PyTorch could run code from it when it loads the "
        "model. The examples must be plain tensors."
    )
