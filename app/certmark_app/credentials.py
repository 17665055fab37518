"""The service's two secrets: its signing key and its first API key."""

import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark_core.certificates.envelope import key_id, public_pem
from certmark_core.schemas.errors import InputError
from certmark_store import keys
from certmark_store.store import Store

SIGNING_KEY_FILE = "signing-key.pem"
API_KEY_FILE = "api-key"


def new_api_key() -> str:
    return f"certmark_{secrets.token_urlsafe(32)}"


def _kept(path: Path, make: Callable[[], bytes]) -> Path:
    """`path`, made if need be: whole, once among racing processes, and for its owner alone."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
            file.write(make())
            file.flush()
            os.fsync(file.fileno())
            os.link(file.name, path)
    return path


def _new_signing_key() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def signing_key(store: Store) -> Ed25519PrivateKey:
    """The key to sign with. Its public half is recorded, so it stays listed once retired."""
    settings = store.settings
    path = settings.signing_key or _kept(settings.data / SIGNING_KEY_FILE, _new_signing_key)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            "bad_signing_key",
            f"{path} cannot be read as an unencrypted Ed25519 private key in PEM form.",
            "Make one with `openssl genpkey -algorithm ed25519`, or unset CERTMARK_SIGNING_KEY.",
        )
    with store.database.write() as session:
        public = key.public_key()
        keys.remember_public_key(session, key_id(public), public_pem(public), is_own=True)
    return key


def ensure_api_key(store: Store) -> Path | None:
    """Take CERTMARK_API_KEY as the first key, or make one. Returns the file that holds it."""
    given, path = store.settings.api_key, store.settings.data / API_KEY_FILE
    with store.database.write() as session:
        project = keys.default_project(session)
        if given is not None:
            keys.set_first_key(session, project, given.get_secret_value().strip())
            return None
        if not keys.has_api_key(session):
            _kept(path, lambda: new_api_key().encode())
            keys.set_first_key(session, project, path.read_text().strip())
        is_current = path.exists() and keys.project_of(session, path.read_text().strip())
        return path if is_current else None
