"""A page of a collection, sent as it is read, so that the API holds one row at a time."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from operator import ge, lt
from typing import Annotated, Generic

from fastapi import Depends, Query
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel
from sqlalchemy import ColumnElement, select
from sqlalchemy.sql.base import ExecutableOption

from certmark_app.routes.dependencies import DEFAULT_LIMIT, Cursor, Limit
from certmark_app.service import Service
from certmark_app.views import Views, viewing
from certmark_core.schemas.base import Name
from certmark_core.schemas.errors import InputError
from certmark_store import lookup
from certmark_store.api_keys import Caller
from certmark_store.lookup import Row

_CHUNK_BYTES = 1 << 20
_JSON = "application/json"
_MOST_WORDS = 8


@dataclass(frozen=True)
class Paging:
    """What every list takes."""

    q: Annotated[
        Name | None, Query(description="Words that must all occur, in a name or at an id's end.")
    ] = None
    since: Annotated[datetime | None, Query(description="Only what was made from then on.")] = None
    until: Annotated[datetime | None, Query(description="Only what was made before then.")] = None
    cursor: Cursor = None
    limit: Limit = DEFAULT_LIMIT

    def where(
        self, table: type[Row], matches: Callable[[str], ColumnElement[bool]]
    ) -> list[ColumnElement[bool]]:
        words = (self.q or "").split()
        if len(words) > _MOST_WORDS:
            raise InputError("invalid_request", f"`q` has over {_MOST_WORDS} words.", "Use fewer.")
        found = list(map(matches, words))
        for moment, holds in ((self.since, ge), (self.until, lt)):
            if moment is not None:
                seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
                found.append(holds(table.created_at, seconds))
        return found


ThePaging = Annotated[Paging, Depends()]


@dataclass(frozen=True)
class Listing(Generic[Row]):
    """The rows that a request asks for. A collection's full and short forms share one."""

    service: Service
    caller: Caller
    table: type[Row]
    paging: Paging
    where: Sequence[ColumnElement[bool]]
    matches: Callable[[str], ColumnElement[bool]]

    def page(self, view: Callable[[Views, Row], BaseModel], *loading: ExecutableOption) -> Response:
        """The JSON of a `Page`. An error after its first chunk breaks the connection off."""
        chunks = self._chunks(view, loading)
        return StreamingResponse(chain([next(chunks)], chunks), media_type=_JSON)

    def _chunks(
        self, view: Callable[[Views, Row], BaseModel], loading: Sequence[ExecutableOption]
    ) -> Iterator[bytes]:
        table, project = self.table, self.caller.project
        cursor, limit = self.paging.cursor, self.paging.limit
        with self.service.store.database.read() as session:
            asked = *self.where, *self.paging.where(table, self.matches)
            ids, after = lookup.page(session, table, project, cursor, limit, *asked)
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
