"""An upload as one flat list of files. Archives are read in place and never extracted."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from certmark_core.data import limits
from certmark_core.data.messages import quoted, refusing_damage
from certmark_core.schemas.files import NamedFile


@dataclass(frozen=True, slots=True)
class Member:
    """One file of an upload. `name` is text with `/` between folders, never a path to open."""

    name: str
    opener: Callable[[], IO[bytes]]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with refusing_damage(self.name), self.opener() as stream:
            yield stream


@contextmanager
def open_members(files: Sequence[NamedFile]) -> Iterator[list[Member]]:
    with ExitStack() as stack:
        members = []
        for file in files:
            limits.FILE_BYTES.require(file.path.stat().st_size, quoted(file.name))
            with refusing_damage(file.name):
                archive = stack.enter_context(zipfile.ZipFile(file.path))
            entries = archive.infolist()
            limits.MEMBERS.require(len(entries), quoted(file.name))
            limits.UNPACKED_BYTES.require(sum(e.file_size for e in entries), quoted(file.name))
            members += [Member(e.filename, partial(archive.open, e)) for e in entries]
        yield members
