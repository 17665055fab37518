"""Files that hold a secret: they appear whole, and only their owner can read them."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from certmark_store import api_keys
from certmark_store.store import Store

log = logging.getLogger(__name__)

API_KEY_FILE = "api-key"


def _write(path: Path, secret: bytes, publish: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            file.write(secret)
            file.flush()
            os.fsync(file.fileno())
        publish(draft, path)


def ensure(path: Path, make: Callable[[], bytes]) -> Path:
    """Of processes that race to make it, one wins."""
    if not path.exists():
        with suppress(FileExistsError):
            _write(path, make(), os.link)
    return path


def replace(path: Path, secret: bytes) -> None:
    _write(path, secret, os.replace)


def ensure_api_key(store: Store) -> Path | None:
    """Take CERTMARK_API_KEY as the first key, or make one. Returns the file that holds it."""
    given, path = store.settings.api_key, store.settings.data / API_KEY_FILE
    with store.database.write() as session:
        project = api_keys.ensure_project(session)
        if given is not None:
            row = api_keys.set_first(session, project, given.get_secret_value().strip())
            if row.revoked_at is not None or not row.is_first:
                state = "was revoked" if row.revoked_at else "was made by `certmark keys`"
                log.warning("CERTMARK_API_KEY %s, so it does not become the first key.", state)
            return None
        if not api_keys.has_first(session):
            ensure(path, lambda: api_keys.new_key().encode())
            api_keys.set_first(session, project, path.read_text().strip())
        kept = api_keys.find(session, path.read_text().strip()) if path.exists() else None
        return path if kept is not None and kept.revoked_at is None else None
