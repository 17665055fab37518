"""Which jobs a process may sign, and with which key.

`certmark serve` signs for the whole service. A command's private server shares the database but may
have other settings, so it adds no key to a service that has one, and leaves others' jobs alone.
"""

import hmac
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_app import live_servers, signing_key
from certmark_app.signing_key import SigningKeyError
from certmark_core.certificates.envelope import key_id
from certmark_store import public_keys
from certmark_store.api_keys import COMMAND
from certmark_store.errors import ConflictError
from certmark_store.jobs import LIVE
from certmark_store.settings import Settings
from certmark_store.tables import Job

_RETRY_SECONDS = 3
_UNSIGNED = select(Job.id).where(Job.status == "signing").order_by(Job.id)


class Signer:
    """A server's: it signs every job, with whichever key its settings name at that moment."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._put_off: dict[str, tuple[float, str]] = {}

    def start(self, session: Session) -> None:
        """Set the key up, as the process starts."""
        self.key(session)

    def require_usable(self, session: Session) -> None:
        """Raise SigningKeyError if this process cannot sign."""
        signing_key.require_usable(self._settings, session)

    def key(self, session: Session) -> Ed25519PrivateKey:
        """The key for this write transaction. It cannot be revoked until the transaction ends."""
        return signing_key.register(self._settings, session)

    def seed_secret(self, session: Session) -> bytes | None:
        """What first seeds are derived from. It reveals nothing of the signing key.

        None if this process cannot sign: a revoked or foreign key may be in anyone's hands.
        """
        try:
            self.require_usable(session)
            key = signing_key.load(self._settings)
        except SigningKeyError:
            return None
        return hmac.digest(key.private_bytes_raw(), b"certmark seeds", "sha256")

    def follow(self, job: Job) -> None:
        """Note that a client submitted the job or waits for it. A server signs it in any case."""

    def put_off(self, job_id: str, reason: str) -> None:
        """Leave this job for a while, so that what holds it up holds up no other."""
        self._put_off[job_id] = time.monotonic() + _RETRY_SECONDS, reason

    def _may_sign(self, session: Session, job_ids: list[str]) -> list[str]:
        return job_ids

    def due(self, session: Session) -> list[str]:
        """The jobs that this process may sign now, oldest first and those put off last."""
        unsigned = list(session.scalars(_UNSIGNED))
        self._put_off = {job: self._put_off[job] for job in unsigned if job in self._put_off}
        again = {job: at for job, (at, _) in self._put_off.items()}
        due = [job for job in unsigned if again.get(job, 0) < time.monotonic()]
        return due and self._may_sign(session, sorted(due, key=lambda job: again.get(job, 0)))

    def lock_next(self, session: Session) -> Job | None:
        for job_id in self.due(session):
            unsigned = select(Job).filter_by(id=job_id, status="signing")
            if job := session.scalar(unsigned.with_for_update(skip_locked=True)):
                return job
        return None

    def require_signer(self, session: Session, job: Job) -> None:
        """Refuse a job that no live process would sign.

        A server outlasts a fault in its key, so it refuses none and lets them wait.
        """

    def why_unsigned(self, session: Session, job: Job) -> str | None:
        """What holds up the job's signature, if anything does."""
        try:
            self.require_usable(session)
        except SigningKeyError:
            return "The service cannot use its signing key. The job ends once that is put right."
        return self._hindrance(job)

    def _hindrance(self, job: Job) -> str | None:
        return self._put_off.get(job.id, (0, None))[1]


class CommandSigner(Signer):
    """Signs only with a key that the service already has, and has not revoked.

    If that is the service's only such key, it signs every job that a stopped server has left.
    Otherwise it signs only the commands' jobs that it submitted or waits for: a live server may
    have been given a key that it has not used yet.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._followed: set[str] = set()

    def start(self, session: Session) -> None:
        # A server that is just starting has yet to register its key.
        if not (public_keys.own(session) or live_servers.key_sources(self._settings.data)):
            signing_key.register(self._settings, session)

    def require_usable(self, session: Session) -> None:
        signing_key.registered(self._settings, session)

    def key(self, session: Session) -> Ed25519PrivateKey:
        try:
            return signing_key.registered(self._settings, session, lock=True)
        except SigningKeyError as error:
            # Unlike a server's outage, this is not worth waiting for.
            cause = "This needs the service's signature, which this command cannot give."
            raise ConflictError(error.code, cause, str(error)) from error

    def follow(self, job: Job) -> None:
        if job.submitted_by == COMMAND and job.status in LIVE:
            self._followed.add(job.id)

    def _among_mine(self, session: Session, job_ids: list[str]) -> list[str]:
        """Those that this process may sign. Raises SigningKeyError if it has no usable key."""
        mine = key_id(signing_key.registered(self._settings, session).public_key())
        standing = [key.id for key in public_keys.own(session) if key.revoked_at is None]
        is_alone = standing == [mine] and not self._has_server()
        return [job_id for job_id in job_ids if is_alone or job_id in self._followed]

    def _has_server(self) -> bool:
        # A cluster's API runs on other machines, where no lock file can tell of it.
        return self._settings.is_cluster or bool(live_servers.key_sources(self._settings.data))

    def _may_sign(self, session: Session, job_ids: list[str]) -> list[str]:
        try:
            return self._among_mine(session, job_ids)
        except SigningKeyError:
            return []

    def require_signer(self, session: Session, job: Job) -> None:
        if self._has_server():
            return
        cause = "The job needs a signature, and no `certmark serve` is running to give it."
        try:
            is_mine = self._among_mine(session, [job.id])
        except SigningKeyError as error:
            raise ConflictError(error.code, cause, str(error)) from error
        if not is_mine:
            remedy = "No command submitted it, so start `certmark serve` on this data folder."
            if job.submitted_by == COMMAND:
                remedy = "Wait for it, or start `certmark serve` on this data folder."
            raise ConflictError("no_signer", cause, remedy)

    def why_unsigned(self, session: Session, job: Job) -> str | None:
        try:
            self.require_signer(session, job)
        except ConflictError as error:
            return str(error)
        return self._hindrance(job)
