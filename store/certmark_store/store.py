"""Everything that lasts: the database and the blobs."""

from dataclasses import dataclass
from typing import Self

from certmark_store.blobs.files import Blobs
from certmark_store.database import Database
from certmark_store.settings import Settings


@dataclass(frozen=True)
class Store:
    settings: Settings
    database: Database
    blobs: Blobs

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(settings, Database(settings), Blobs(settings))
