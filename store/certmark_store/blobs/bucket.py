"""Blobs in an S3 bucket. The `AWS_` environment variables give the endpoint and credentials."""

from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError
from obstore.store import S3Store

from certmark_store.blobs import CHUNK_BYTES, BlobsUnreachableError

_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 2


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise BlobsUnreachableError(str(error).partition("\n")[0]) from error


class Bucket:
    def __init__(self, url: str) -> None:
        with _reaching():
            self._store = S3Store.from_url(
                url,
                client_options={"timeout": timedelta(seconds=120), "allow_http": True},
                retry_config={"max_retries": 4},
            )
            self._hasty = S3Store.from_url(
                url,
                client_options={"timeout": timedelta(seconds=3), "allow_http": True},
                retry_config={"max_retries": 0},
            )

    def path(self, key: str) -> None:
        return None

    def stamp(self, key: str) -> Hashable:
        with suppress(FileNotFoundError), _reaching():
            found = self._store.head(key)
            return found["e_tag"], found["size"], found["last_modified"]
        return None

    def write(self, key: str, chunks: Iterable[bytes]) -> None:
        # The chunks may come from this bucket, and obstore panics if it is called inside a call.
        source = iter(chunks)
        with _reaching(), ThreadPoolExecutor(1) as aside:
            chunks = iter(lambda: aside.submit(next, source, None).result(), None)
            self._store.put(key, chunks, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

    def read(self, key: str) -> Iterator[bytes]:
        # One request a chunk, so that a slow reader runs into no time limit.
        with _reaching():
            size = self._store.head(key)["size"]
            for start in range(0, size, CHUNK_BYTES):
                end = min(start + CHUNK_BYTES, size)
                yield bytes(self._store.get_range(key, start=start, end=end))

    def remove(self, keys: Iterable[str]) -> None:
        if listed := list(keys):
            with _reaching():
                self._store.delete(listed)

    def listing(self, prefix: str) -> Iterator[tuple[str, float]]:
        with _reaching():
            for batch in self._store.list(prefix, chunk_size=1000):
                yield from ((each["path"], each["last_modified"].timestamp()) for each in batch)

    def probe(self) -> None:
        try:
            with _reaching():
                self._hasty.list_with_delimiter("probe")
        except FileNotFoundError as error:
            raise BlobsUnreachableError("The bucket does not exist.") from error
