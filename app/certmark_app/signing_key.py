"""The key that the service signs with. It is read anew for each use, so it can change live."""

from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy.orm import Session

from certmark_app import live_servers, secret_files
from certmark_core.certificates.envelope import key_id, public_pem
from certmark_core.schemas.errors import InputError
from certmark_store import public_keys
from certmark_store.settings import Settings
from certmark_store.tables import PublicKey

SIGNING_KEY_FILE = "signing-key.pem"
# An empty file, which says that the service has had a key at CERTMARK_SIGNING_KEY.
_WAS_GIVEN_FILE = "signing-key.given"

_MAKE_ONE = "`openssl genpkey -algorithm ed25519`"
_USE_THE_SERVICES = "Set CERTMARK_URL to the running service, or CERTMARK_SIGNING_KEY to its key."


class SigningKeyError(InputError):
    """Nothing can be signed until the operator has put this right."""


def _new_pem() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def path_of(settings: Settings) -> Path:
    return settings.signing_key or settings.data / SIGNING_KEY_FILE


def _generate_if_missing(settings: Settings) -> None:
    if settings.signing_key is None:
        secret_files.ensure(path_of(settings), _new_pem)


def load(settings: Settings) -> Ed25519PrivateKey:
    """The key that the settings name, whether or not the service knows it. It makes none."""
    path = path_of(settings)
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
    """Raise SigningKeyError if `register` would."""
    _generate_if_missing(settings)
    _require_standing(session.get(PublicKey, key_id(load(settings).public_key())))


def register(settings: Settings, session: Session) -> Ed25519PrivateKey:
    """The key for this transaction, which is generated if need be and becomes the service's own.

    Its public half is recorded, and stays listed once retired.
    """
    _generate_if_missing(settings)
    key = load(settings)
    public = key.public_key()
    _require_standing(public_keys.remember(session, key_id(public), public_pem(public), own=True))
    if settings.signing_key and not (note := settings.data / _WAS_GIVEN_FILE).exists():
        with suppress(OSError):  # A cluster needs no data folder that can be written.
            note.touch()
    return key


def require_not_forgotten(settings: Settings) -> None:
    """Keep a server from generating a key only because CERTMARK_SIGNING_KEY was left unset."""
    would_generate = settings.signing_key is None and not path_of(settings).exists()
    if would_generate and (settings.data / _WAS_GIVEN_FILE).exists():
        raise SigningKeyError(
            "no_signing_key",
            f"The service in {settings.data} signs with a key at CERTMARK_SIGNING_KEY, which is "
            "not set.",
            "Set it again. To give the service a new key, run `certmark signing-keys add`.",
        )


def registered(settings: Settings, session: Session, *, lock: bool = False) -> Ed25519PrivateKey:
    """The key, if it is one of the service's own already and is not revoked. It adds nothing.

    With `lock`, the key cannot be revoked until the transaction ends.
    """
    path = path_of(settings)
    if settings.signing_key is None and not path.exists():
        raise SigningKeyError(
            "no_signing_key",
            f"The service's signing key is not in {settings.data}.",
            f"{_USE_THE_SERVICES} To give the service a new key, run `certmark signing-keys add`.",
        )
    key = load(settings)
    locking = {"read": True} if lock else None
    row = session.get(PublicKey, key_id(key.public_key()), with_for_update=locking)
    if row is None or not row.is_own:
        raise SigningKeyError(
            "unknown_signing_key",
            f"{path} is not one of the service's signing keys.",
            f"{_USE_THE_SERVICES} To make this key one of them, run `certmark signing-keys add`.",
        )
    if row.revoked_at is not None:
        raise SigningKeyError(
            "revoked_signing_key",
            f"The signing key in {path} was revoked.",
            f"{_USE_THE_SERVICES} To give the service a new key, put one at CERTMARK_SIGNING_KEY "
            "and run `certmark signing-keys add`.",
        )
    return key


def _is_given(settings: Settings) -> bool:
    """Whether the key is the operator's file, by these settings or those of every live server."""
    is_named_here = settings.signing_key is not None
    return is_named_here or live_servers.key_sources(settings.data) == {live_servers.GIVEN_KEY}


def generated_id(settings: Settings) -> str | None:
    """The id of the key in use, if certmark made it and it is on this machine."""
    is_here = not _is_given(settings) and path_of(settings).exists()
    return key_id(load(settings).public_key()) if is_here else None


def rotate(settings: Settings, session: Session) -> str:
    """Replace the generated key, which is then lost, and return the new one's id."""
    if _is_given(settings):
        raise InputError(
            "own_signing_key",
            "The signing key is the file at CERTMARK_SIGNING_KEY, which certmark never changes.",
            f"Replace that file with one from {_MAKE_ONE}. A server uses it at once, and "
            "commands do after `certmark signing-keys add`.",
        )
    if (old := generated_id(settings)) is None:
        raise InputError(
            "no_signing_key",
            f"There is no signing key in {settings.data} to replace.",
            "Run this where the API runs, with the API's CERTMARK_DATA.",
        )
    if (own := public_keys.own(session)) and old not in [key.id for key in own]:
        raise InputError(
            "unknown_signing_key",
            f"{path_of(settings)} is not one of the service's signing keys.",
            "Run this with the API's CERTMARK_ settings. To make this key one of the service's, "
            "run `certmark signing-keys add`.",
        )
    secret_files.replace(path_of(settings), _new_pem())
    return key_id(register(settings, session).public_key())
