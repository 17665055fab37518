"""Which `certmark serve` processes are running on a data folder, for commands that share it.

Each holds a lock on a file of its own. The system frees the lock however the process ends.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings

_FOLDER = "servers"

# A file's name starts with where its server's signing key comes from.
GENERATED_KEY, GIVEN_KEY = "generated", "given"
_WITH = {GENERATED_KEY: "without", GIVEN_KEY: "with"}


def _taking_turns(data: Path) -> FileLock:
    """Testing a lock holds it for a moment, which another tester would take for a live server."""
    return FileLock(data / f"{_FOLDER}.lock")


@contextmanager
def running(settings: Settings) -> Iterator[None]:
    """Count this process as a live server while the block lasts.

    Refuses to mix servers that sign with a generated key and servers that were given their own.
    """
    source = GENERATED_KEY if settings.signing_key is None else GIVEN_KEY
    (folder := settings.data / _FOLDER).mkdir(exist_ok=True)
    with _taking_turns(settings.data):
        _remove_ended(folder)
        other = GIVEN_KEY if source == GENERATED_KEY else GENERATED_KEY
        if any(folder.glob(f"{other}-*.lock")):
            raise InputError(
                "other_signing_key",
                f"A server runs on {settings.data} {_WITH[other]} CERTMARK_SIGNING_KEY, so each "
                "would sign some of the other's jobs.",
                "Give both the same CERTMARK_SIGNING_KEY, or stop the other first.",
            )
        held = FileLock(folder / f"{source}-{secrets.token_hex(8)}.lock").acquire()
    with held:
        yield


def key_sources(data: Path) -> set[str]:
    """GENERATED_KEY, GIVEN_KEY or both, by what the live servers sign with. Empty if none lives."""
    if not (folder := data / _FOLDER).is_dir():
        return set()
    with _taking_turns(data):
        _remove_ended(folder)
        return {file.name.partition("-")[0] for file in folder.glob("*.lock")}


def _remove_ended(folder: Path) -> None:
    for file in folder.glob("*.lock"):
        try:
            with FileLock(file, blocking=False):
                pass
        except Timeout:
            continue
        file.unlink(missing_ok=True)
