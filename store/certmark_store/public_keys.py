"""The public keys that the service believes, and what it has taken back."""

from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from certmark_store.database import insert
from certmark_store.errors import NotFoundError
from certmark_store.tables import Certificate, Now, PublicKey


def remember(session: Session, key_id: str, pem: str, *, own: bool) -> PublicKey:
    """The row cannot be revoked until the transaction ends, so what it signs is not missed."""
    new = insert(session, PublicKey).values(id=key_id, pem=pem, is_own=own)
    session.execute(new.on_conflict_do_nothing())
    key = session.get_one(PublicKey, key_id, with_for_update={"read": True})
    if own and not key.is_own:
        key.is_own = True
    return key


def forget_peer(session: Session, key_id: str) -> bool:
    """Whether there was such a key. The service's own keys are never forgotten."""
    key = session.get(PublicKey, key_id)
    if key is None or key.is_own:
        return False
    session.delete(key)
    return True


def oldest_first(session: Session) -> Sequence[PublicKey]:
    return session.scalars(select(PublicKey).order_by(PublicKey.created_at, PublicKey.id)).all()


def own(session: Session) -> list[PublicKey]:
    """The service's own keys, revoked ones included, oldest first."""
    return [key for key in oldest_first(session) if key.is_own]


def trusted(session: Session) -> list[str]:
    """Every key whose commitments count here, in PEM form."""
    return [key.pem for key in oldest_first(session) if key.revoked_at is None]


def holding_trusted(session: Session) -> Sequence[PublicKey]:
    """The trusted keys. None can be revoked until the transaction ends."""
    query = select(PublicKey).filter_by(revoked_at=None).order_by(PublicKey.id)
    return session.scalars(query.with_for_update(read=True)).all()


def revoke_key(session: Session, key_id: str) -> None:
    """Take back one of the service's own keys, and with it every certificate that rests on it."""
    key = session.get(PublicKey, key_id, with_for_update=True)
    if key is None or not key.is_own:
        raise NotFoundError(
            "not_found",
            "This service has never signed with a key of this id.",
            "See `certmark signing-keys list`.",
        )
    key.revoked_at = key.revoked_at or session.scalar(select(Now()))
    # Whoever has the key can commit to labels of their choice, and have a later key certify them.
    for column, deed in (("key_id", "signed it"), ("labels_key_id", "committed its labels")):
        resting = update(Certificate).filter_by(revoked=None, **{column: key_id})
        reason = f"The key that {deed} was revoked."
        session.execute(resting.values(revoked=reason, revoked_at=key.revoked_at))


def revoked_jobs(session: Session) -> Sequence[str]:
    """The jobs whose certificates are revoked, apart from those that went with their key."""
    query = select(Certificate.job_id).join(PublicKey).where(Certificate.revoked.is_not(None))
    return session.scalars(query.where(PublicKey.revoked_at.is_(None))).all()
