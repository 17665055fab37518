"""The policy that users hold: its rules, and how it finds a service and a registry."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from certmark.client import Client
from certmark.connecting import connect
from certmark.errors import full_package_needed
from certmark.gating.rules import Decision, Rules
from certmark.local_files import Paths
from certmark_core.schemas.errors import InputError

REGISTRY_SCHEME = "models:/"


class Policy(Rules):
    """It passes a model when every check passes. `load` reads one from a file."""

    def gate(self, model: Paths, client: Client | None = None) -> Decision:
        """Certify a model's files, or `models:/NAME/VERSION`, which is then tagged and promoted.

        Whatever keeps it from a verdict is raised. With no `client`, it connects as commands do.
        """
        with nullcontext(client) if client else connect_with_lasting_key() as connected:
            if isinstance(model, str) and model.startswith(REGISTRY_SCHEME):
                from certmark.registry.promotion import gate_uri

                return gate_uri(self, model, connected)
            return self.certify(model, self.requests(connected), connected)


@contextmanager
def connect_with_lasting_key() -> Iterator[Client]:
    """As `connect`, but refuses to sign with a key that nobody could check against later."""
    is_embedded = not os.environ.get("CERTMARK_URL")
    if is_embedded and not _embedded_key_lasts():
        raise InputError(
            "temporary_signing_key",
            "The gate would sign with a key that nobody has chosen to keep, so its certificates "
            "might never be checked.",
            "Set CERTMARK_URL to a running service, CERTMARK_SIGNING_KEY to a key that you keep, "
            "or CERTMARK_DATA to a folder that you keep.",
        )
    with connect() as client:
        if is_embedded:
            # A verdict needs this signed list, so find out before any job whether it can be had.
            client.revocations()
        yield client


@full_package_needed()
def _embedded_key_lasts() -> bool:
    from certmark_app.signing_key import SIGNING_KEY_FILE
    from certmark_store.settings import Settings

    settings = Settings()
    if settings.signing_key or "data" in settings.model_fields_set:
        return True
    # A CI runner's home folder goes when its job ends, even if an earlier step made the key.
    is_on_runner = os.environ.get("CI", "").lower() not in ("", "0", "false")
    return not is_on_runner and (settings.data / SIGNING_KEY_FILE).exists()
