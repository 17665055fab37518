"""A page of a collection, sent as it is read, so that the API holds one row at a time."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic

from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel
from sqlalchemy import ColumnElement, select
from sqlalchemy.sql.base import ExecutableOption

from certmark_app.service import Service
from certmark_app.views import Views, viewing
from certmark_store import lookup
from certmark_store.api_keys import Caller
from certmark_store.lookup import Row

_CHUNK_BYTES = 1 << 20
_JSON = "application/json"


@dataclass(frozen=True)
class Listing(Generic[Row]):
    """The rows that a request asks for. A collection's full and short forms share one."""

    service: Service
    caller: Caller
    table: type[Row]
    cursor: str | None
    limit: int
    where: Sequence[ColumnElement[bool]]

    def page(self, view: Callable[[Views, Row], BaseModel], *loading: ExecutableOption) -> Response:
        """The JSON of a `Page`. An error after its first chunk breaks the connection off."""
        chunks = self._chunks(view, loading)
        return StreamingResponse(chain([next(chunks)], chunks), media_type=_JSON)

    def _chunks(
        self, view: Callable[[Views, Row], BaseModel], loading: Sequence[ExecutableOption]
    ) -> Iterator[bytes]:
        table, project = self.table, self.caller.project
        with self.service.store.database.read() as session:
            ids, after = lookup.page(session, table, project, self.cursor, self.limit, *self.where)
        left, matching = deque(ids), select(table).where(*self.where).options(*loading)
        chunk, comma = bytearray(b'{"items":['), b""
        while left:
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
            # No transaction stays open while a slow client reads, so a row may have gone meanwhile.
            with viewing(self.service, self.caller) as views:
                while left and len(chunk) < _CHUNK_BYTES:
                    if row := views.session.scalar(matching.where(table.id == left.popleft())):
                        chunk += comma + view(views, row).model_dump_json(by_alias=True).encode()
                        comma = b","
        yield bytes(chunk + f'],"next":{json.dumps(after)}}}'.encode())
