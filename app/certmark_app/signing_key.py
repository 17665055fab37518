"""The key that the service signs with. It is read anew for each use, so it can change live."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy.orm import Session

from certmark_app import secret_files
from certmark_core.certificates.envelope import key_id, public_pem
from certmark_core.schemas.errors import InputError
from certmark_store import public_keys
from certmark_store.settings import Settings
from certmark_store.tables import PublicKey

SIGNING_KEY_FILE = "signing-key.pem"

_MAKE_ONE = "`openssl genpkey -algorithm ed25519`"


class SigningKeyError(InputError):
    """Nothing can be signed until the operator has put this right."""


def _new_pem() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load(settings: Settings) -> Ed25519PrivateKey:
    path = settings.signing_key or secret_files.ensure(settings.data / SIGNING_KEY_FILE, _new_pem)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise SigningKeyError(
            "bad_signing_key",
            f"{path} cannot be read as an unencrypted Ed25519 private key in PEM form.",
            f"Make one with {_MAKE_ONE}, or unset CERTMARK_SIGNING_KEY.",
        )
    return key


def _require_standing(row: PublicKey | None) -> None:
    if row is not None and row.revoked_at is not None:
        raise SigningKeyError(
            "revoked_signing_key",
            "The signing key was revoked.",
            "Run `certmark signing-keys rotate`, or put a new key at CERTMARK_SIGNING_KEY.",
        )


def require_usable(settings: Settings, session: Session) -> None:
    _require_standing(session.get(PublicKey, key_id(load(settings).public_key())))


def current(settings: Settings, session: Session) -> Ed25519PrivateKey:
    """The key for this transaction. Its public half is recorded, and stays listed once retired."""
    key = load(settings)
    public = key.public_key()
    _require_standing(public_keys.remember(session, key_id(public), public_pem(public), own=True))
    return key


def generated_id(settings: Settings) -> str | None:
    """The id of the key in use, if certmark made it and it is on this machine."""
    is_here = settings.signing_key is None and (settings.data / SIGNING_KEY_FILE).exists()
    return key_id(load(settings).public_key()) if is_here else None


def rotate(settings: Settings, session: Session) -> str:
    """Replace the generated key, which is then lost, and return the new one's id."""
    if settings.signing_key is not None:
        raise InputError(
            "own_signing_key",
            "The signing key is the file at CERTMARK_SIGNING_KEY, which certmark never changes.",
            f"Replace that file with one from {_MAKE_ONE}. It is used at once.",
        )
    if generated_id(settings) is None:
        raise InputError(
            "no_signing_key",
            f"There is no signing key in {settings.data} to replace.",
            "Run this where the API runs, with the API's CERTMARK_DATA.",
        )
    secret_files.replace(settings.data / SIGNING_KEY_FILE, _new_pem())
    return key_id(current(settings, session).public_key())
