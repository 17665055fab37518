"""Projects, and their API keys, of which only a hash is kept."""

import base64
import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from certmark_core.schemas.views import Role
from certmark_store.database import insert
from certmark_store.errors import NotFoundError
from certmark_store.tables import ApiKey, Now, Project, new_id

DEFAULT_PROJECT = "default"


# In place of a key's id: a command's private server, and the registry watcher.
COMMAND, WATCHER = "command", "watcher"


@dataclass(frozen=True)
class Caller:
    """Who sent a request. `key` is the key's id, and never the key."""

    project: str
    role: str
    key: str

    @property
    def is_owner(self) -> bool:
        return self.role == "owner"


def is_owners(session: Session, key: str | None) -> bool:
    """Whether a `submitted_by` stands for an owner. The registry watcher is none."""
    return key == COMMAND or session.scalar(select(ApiKey.role).filter_by(id=key)) == "owner"


def new_key() -> str:
    return f"certmark_{secrets.token_urlsafe(32)}"


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def ensure_project(session: Session, name: str = DEFAULT_PROJECT) -> str:
    """Its id. The row stays locked, so processes that start together set keys up in turn."""
    secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    new = insert(session, Project).values(id=new_id("project"), name=name, callback_secret=secret)
    session.execute(new.on_conflict_do_nothing())
    query = select(Project.id).filter_by(name=name)
    return session.scalars(query.with_for_update(key_share=True)).one()


def project_names(session: Session) -> Sequence[str]:
    return session.scalars(select(Project.name).order_by(Project.name)).all()


def find_project(session: Session, name: str) -> str:
    """Its id. As when a key is made, the name's case does not matter."""
    for project in projects(session):
        if project.name.casefold() == name.strip().casefold():
            return project.id
    raise NotFoundError("not_found", f"There is no project {name!r}.", "See `certmark quota list`.")


def projects(session: Session) -> Sequence[Project]:
    return session.scalars(select(Project).order_by(Project.name)).all()


def find(session: Session, key: str) -> ApiKey | None:
    """A revoked key is found too."""
    return session.scalar(select(ApiKey).filter_by(sha256=key_hash(key)))


def has_first(session: Session) -> bool:
    return session.scalar(select(ApiKey.id).filter_by(is_first=True).limit(1)) is not None


def add(session: Session, project: str, name: str, role: Role, key: str) -> ApiKey:
    row = ApiKey(id=new_id("key"), project_id=project, name=name, role=role, sha256=key_hash(key))
    session.add(row)
    return row


def set_first(session: Session, project: str, key: str) -> ApiKey:
    """Make `key` the first key, in place of any earlier one. A known key stays as it is."""
    if (row := find(session, key)) is None:
        session.execute(delete(ApiKey).filter_by(is_first=True, revoked_at=None))
        row = add(session, project, "first", "owner", key)
        row.is_first = True
    return row


def by_project(session: Session) -> list[tuple[str, ApiKey]]:
    """Each key, after its project's name."""
    query = select(Project.name, ApiKey).join(ApiKey).order_by(Project.name, ApiKey.id)
    return [(name, key) for name, key in session.execute(query)]


def revoke(session: Session, id_or_key: str) -> ApiKey:
    row = find(session, id_or_key) or session.get(ApiKey, id_or_key)
    if row is None:
        raise NotFoundError("not_found", "There is no such key.", "See `certmark keys list`.")
    row.revoked_at = row.revoked_at or session.scalar(select(Now()))
    return row
