"""Parameters and answers that several routes share."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query
from fastapi.responses import FileResponse

from certmark_store.blobs import Blobs, StoredFile
from certmark_store.errors import NotFoundError
from certmark_store.rows import ID_PATTERN
from certmark_store.tables import Json

Cursor = Annotated[str | None, Query(pattern=ID_PATTERN, description="The last page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=200)]
Sha256 = Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$")]

DEFAULT_LIMIT = 50


def download(blobs: Blobs, files: Sequence[Json], name: str | None) -> FileResponse:
    """The file called `name`, or the first one."""
    for file in map(StoredFile.model_validate, files):
        if name in (None, file.name):
            return FileResponse(
                blobs.path(file.key),
                media_type="application/octet-stream",
                filename=file.name,
                headers={"X-Content-Type-Options": "nosniff"},
            )
    names = ", ".join(repr(file["name"]) for file in files) or "none"
    raise NotFoundError("not_found", f"There is no file {name!r} here.", f"The files are: {names}.")
