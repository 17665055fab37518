"""Add members to a zip as it streams past, so that no copy of it needs room on this machine."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator

# Only a zip's directory, at its end, is read and written again. Ours list a few members.
_TAIL_BYTES = 4 << 20


class _Tail(io.BytesIO):
    """The part of a file from `start` on, with positions counted from the file's beginning."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return super().tell() + self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(offset - self._start * (whence == io.SEEK_SET), whence) + self._start

    def truncate(self, size: int | None = None, /) -> int:
        return super().truncate(None if size is None else size - self._start) + self._start


def appended(
    chunks: Iterable[bytes], size: int, add: Callable[[zipfile.ZipFile], None]
) -> Iterator[bytes]:
    """The bytes of a zip of this size, after `add` has written to it."""
    before = max(0, size - _TAIL_BYTES)
    tail = _Tail(before)
    for chunk in chunks:
        if before:
            yield chunk[:before]
        tail.write(chunk[before:])
        before = max(0, before - len(chunk))
    with zipfile.ZipFile(tail, "a") as archive:
        add(archive)
    yield tail.getvalue()
