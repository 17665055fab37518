"""API keys, of which only a hash is kept, and the public keys that the service believes."""

import hashlib
from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from certmark_store.tables import ApiKey, Base, Project, PublicKey, new_id

_DEFAULT_PROJECT = "default"
_FIRST_KEY = "first"


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _insert_if_new(session: Session, table: type[Base], **values: object) -> None:
    is_sqlite = session.get_bind().dialect.name == "sqlite"
    statement = sqlite.insert(table) if is_sqlite else postgresql.insert(table)
    session.execute(statement.values(**values).on_conflict_do_nothing())


def default_project(session: Session) -> str:
    """Its id. The row stays locked, so processes that start together set keys up in turn."""
    _insert_if_new(session, Project, id=new_id("project"), name=_DEFAULT_PROJECT)
    query = select(Project.id).where(Project.name == _DEFAULT_PROJECT)
    return session.scalars(query.with_for_update(key_share=True)).one()


def project_of(session: Session, key: str) -> str | None:
    return session.scalar(select(ApiKey.project_id).where(ApiKey.sha256 == key_hash(key)))


def has_api_key(session: Session) -> bool:
    return session.scalar(select(ApiKey.id).limit(1)) is not None


def set_first_key(session: Session, project: str, key: str) -> None:
    """Make `key` the first key, in place of any earlier one, unless it is already known."""
    if project_of(session, key) is None:
        session.execute(delete(ApiKey).where(ApiKey.name == _FIRST_KEY))
        session.add(
            ApiKey(id=new_id("key"), project_id=project, name=_FIRST_KEY, sha256=key_hash(key))
        )


def remember_public_key(session: Session, key_id: str, pem: str, *, is_own: bool) -> None:
    _insert_if_new(session, PublicKey, id=key_id, pem=pem, is_own=is_own)
    session.get_one(PublicKey, key_id).is_own |= is_own


def forget_peer_key(session: Session, key_id: str) -> bool:
    """Whether there was such a key. The service's own keys are never forgotten."""
    key = session.get(PublicKey, key_id)
    if key is None or key.is_own:
        return False
    session.delete(key)
    return True


def public_keys(session: Session) -> Sequence[PublicKey]:
    return session.scalars(select(PublicKey).order_by(PublicKey.id)).all()


def trusted_pem(session: Session) -> bytes:
    """Every key whose commitments count here, as one PEM file."""
    return "".join(key.pem for key in public_keys(session)).encode()
