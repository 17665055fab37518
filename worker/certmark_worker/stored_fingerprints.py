"""The project's fingerprints, as one call of a job sees them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, select

from certmark_core.certificates.envelope import read_unverified
from certmark_core.data.dataset import Dataset
from certmark_core.data.read_dataset import is_named_as_json
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.folders import weights_sha256
from certmark_core.schemas.issued import Drawn, FingerprintCommitment, Issued, Opening
from certmark_core.schemas.statement import UploadRecord
from certmark_store import fingerprints
from certmark_store.api_keys import is_owners
from certmark_store.lookup import find_fingerprint
from certmark_store.queue import ClaimedShard
from certmark_store.store import Store
from certmark_store.tables import Fingerprint, Job, Upload
from certmark_worker.upload_cache import UploadCache


def _drawn(row: Fingerprint) -> Drawn:
    return Drawn(id=row.id, serial=row.serial, opening=Opening(secret=row.secret, salt=row.salt))


@dataclass(frozen=True)
class StoredFingerprints:
    store: Store
    uploads: UploadCache
    claim: ClaimedShard
    rows: Mapping[str, Upload]
    trusts_all: bool = False

    @property
    def may_score(self) -> bool:
        """The registry watcher may not, since it certifies whatever anyone registers."""
        with self.store.database.read() as session:
            return is_owners(session, session.get_one(Job, self.claim.job).submitted_by)

    def own(self) -> Drawn:
        with self.store.database.read() as session:
            return _drawn(fingerprints.of_job(session, self.claim.job))

    def issued(self, fingerprint_id: str) -> Issued:
        find = find_fingerprint if self.trusts_all else fingerprints.find_usable
        with self.store.database.read() as session:
            row = find(session, self.claim.project, fingerprint_id)
        commitment = FingerprintCommitment(**read_unverified(row.envelope or b"").predicate)
        return Issued(**dict(_drawn(row)), commitment=commitment, imported_from=row.imported_from)

    def _ids(self, *where: ColumnElement[bool]) -> list[str]:
        listed = fingerprints.issued_ids if self.trusts_all else fingerprints.usable_ids
        with self.store.database.read() as session:
            return list(session.scalars(listed(self.claim.project).where(*where)))

    def of_original(self, field: str | None) -> list[str]:
        if field is None:
            return self._ids()
        return self._ids(Fingerprint.original_sha256 == weights_sha256(self.rows[field].files))

    def including_untrusted(self) -> "StoredFingerprints":
        return replace(self, trusts_all=True)

    def with_landmark(self, digests: Collection[str]) -> list[str]:
        return self._ids(Fingerprint.landmark.in_(digests))

    def probes(self, record: UploadRecord) -> Dataset | None:
        alike = select(Upload).filter_by(
            project_id=self.claim.project, kind="dataset", status="ready", sha256=record.sha256
        )
        with self.store.database.read() as session:
            found = session.scalars(alike.order_by(Upload.id)).all()
        # Among several files, the names say which part each plays.
        names = {(file.name, file.sha256) for file in record.files}
        for upload in found:
            is_named_alike = names == {(file["name"], file["sha256"]) for file in upload.files}
            is_read_alike = DatasetOptions(**upload.options) == DatasetOptions(**record.read_as)
            as_json = {is_named_as_json(n) for n in (upload.files[0]["name"], record.files[0].name)}
            is_renamed = len(names) == len(as_json) == 1
            if is_read_alike and (is_named_alike or is_renamed):
                self.uploads.require_intact(upload)
                return self.uploads.dataset(upload)
        return None
