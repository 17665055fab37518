"""Long polling. One query a tick serves every waiting request, and none holds a thread."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from certmark_core.schemas.views import UNSETTLED, JobView, UploadView
from certmark_store.database import Database
from certmark_store.jobs import LIVE
from certmark_store.tables import Job, Upload

View = TypeVar("View", bound=UploadView | JobView[Any])

MAX_WAIT_SECONDS = 600
_TICK_SECONDS = 0.1

Wait = Annotated[
    float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for it to settle.")
]


class LongPolls:
    def __init__(self, database: Database) -> None:
        self.is_stopping = False
        self._database = database
        self._waiters: Counter[str] = Counter()
        self._turn = asyncio.Lock()
        self._tick: asyncio.Task[set[str]] | None = None

    async def settled(self, read: Callable[[], View], seconds: float) -> View:
        """What `read` returns once its status has settled, `seconds` are up or the API stops."""
        deadline = time.monotonic() + seconds
        if seconds == 0:
            return await run_in_threadpool(read)
        if (view := await self._in_turn(read)).status not in UNSETTLED:
            return view
        self._waiters += Counter([view.id])
        try:
            while time.monotonic() < deadline and not self.is_stopping:
                if self._tick is None or self._tick.done():
                    self._tick = asyncio.create_task(self._next_tick())
                if view.id in await asyncio.shield(self._tick):
                    break
        finally:
            self._waiters -= Counter([view.id])
        return await self._in_turn(read)

    async def _in_turn(self, read: Callable[[], View]) -> View:
        """Hundreds may wake at once, and no other request should queue behind them all."""
        async with self._turn:
            return await run_in_threadpool(read)

    async def _next_tick(self) -> set[str]:
        await asyncio.sleep(_TICK_SECONDS)
        return await run_in_threadpool(self._settled_among, set(self._waiters))

    def _settled_among(self, ids: set[str]) -> set[str]:
        jobs = select(Job.id).where(Job.id.in_(ids), Job.status.in_(LIVE))
        uploads = select(Upload.id).where(Upload.id.in_(ids), Upload.status == "pending")
        with self._database.read() as session:
            return ids - set(session.scalars(jobs.union_all(uploads)))
