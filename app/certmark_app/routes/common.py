"""Parameters and answers that several routes share."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated
from urllib.parse import quote

from fastapi import Query
from fastapi.responses import StreamingResponse

from certmark_store.blob_marker import doubting_damage
from certmark_store.blobs.files import StoredFile
from certmark_store.errors import NotFoundError
from certmark_store.rows import ID_PATTERN
from certmark_store.store import Store
from certmark_store.tables import Json

Cursor = Annotated[str | None, Query(pattern=ID_PATTERN, description="The last page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=200)]
Sha256 = Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$")]

DEFAULT_LIMIT = 50


class Download(StreamingResponse):
    media_type = "application/octet-stream"


def download(store: Store, files: Sequence[Json], name: str | None) -> Download:
    """The file called `name`, or the first one."""
    for file in map(StoredFile.model_validate, files):
        if name in (None, file.name):
            chunks = store.blobs.read(file)
            headers = {
                "Content-Length": str(file.size),
                "Content-Disposition": f"attachment; filename*=utf-8''{quote(file.name, safe='')}",
                "X-Content-Type-Options": "nosniff",
            }
            # With the first chunk in hand, a missing or small damaged blob gets a clear answer.
            with doubting_damage(store):
                return Download(chain([next(chunks)], chunks), headers=headers)
    names = ", ".join(repr(file["name"]) for file in files) or "none"
    raise NotFoundError("not_found", f"There is no file {name!r} here.", f"The files are: {names}.")
