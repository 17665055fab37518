"""Where a client's service comes from."""

import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from certmark.client import Client
from certmark.errors import full_package_needed
from certmark.local_files import PathLike


@contextmanager
def embedded(data: PathLike | None = None) -> Iterator[Client]:
    """A client of a private server that lasts as long as the block.

    By default it uses the settings and the lasting data folder of `certmark serve`. With `data`,
    it keeps everything in that folder, whatever the environment says.
    """
    with full_package_needed():
        from certmark.serving import private_server
        from certmark_store.settings import Settings

    alone = dict.fromkeys(("database_url", "broker_url", "blob_url", "signing_key"))
    settings = Settings() if data is None else Settings(data=Path(data), **alone)
    if "log_level" not in settings.model_fields_set:
        settings = settings.model_copy(update={"log_level": "warning"})
    key = secrets.token_urlsafe(32)
    with private_server(settings, key) as url, Client(url, key, use_proxies=False) as client:
        yield client


def connect() -> AbstractContextManager[Client]:
    """The service at CERTMARK_URL, with CERTMARK_API_KEY, or else an embedded one."""
    if url := os.environ.get("CERTMARK_URL"):
        return Client(url, os.environ.get("CERTMARK_API_KEY"))
    return embedded()
