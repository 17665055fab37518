"""The service's first API key, which is an owner's."""

import logging
from pathlib import Path

from certmark_app import secret_files
from certmark_store import api_keys
from certmark_store.store import Store

log = logging.getLogger(__name__)

API_KEY_FILE = "api-key"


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
            secret_files.ensure(path, lambda: api_keys.new_key().encode())
            api_keys.set_first(session, project, path.read_text().strip())
        kept = api_keys.find(session, path.read_text().strip()) if path.exists() else None
        return path if kept is not None and kept.revoked_at is None else None
