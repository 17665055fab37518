"""Jobs that mark a model, run in this process, and a fingerprint's key by its definition."""

import hashlib
import struct
import zipfile

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark_core.certificates import envelope
from certmark_core.claims import registry
from certmark_core.jobs.protocol import load_job
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.issued import FingerprintCommitment, Issued
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import Provenance
from support.local_jobs import LocalInputs, run_job


def chacha20(key, counter, nonce):
    """One block, as RFC 8439 defines it."""
    start = struct.unpack("<16I", b"expand 32-byte k" + key + struct.pack("<I", counter) + nonce)
    x = list(start)
    columns = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
    diagonals = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]
    for a, b, c, d in (columns + diagonals) * 10:
        for p, q, r, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[p] = (x[p] + x[q]) % 2**32
            x[r] ^= x[p]
            x[r] = (x[r] << bits | x[r] >> 32 - bits) % 2**32
    return struct.pack(
        "<16I", *((one + other) % 2**32 for one, other in zip(x, start, strict=True))
    )


def key_by_definition(secret, name, shape):
    count, nonce = int(np.prod(shape)), hashlib.sha256(name.encode()).digest()[:12]
    stream = b"".join(chacha20(secret, block, nonce) for block in range(count // 64 + 1))
    ones = torch.tensor([byte.bit_count() for byte in stream[:count]], dtype=torch.float64)
    return ((ones - 4) / 2**0.5).view(shape)


def listed(files):
    return [files] if isinstance(files, NamedFile) else list(files)


class Project(LocalInputs):
    """Every draft goes through the checks that the signer makes of its figures."""

    def _record(self, field):
        files, options = self.sources[field]
        return {
            "id": field,
            "name": None,
            "sha256": self.model_sha256(field),
            "files": [{"name": f.name, "sha256": file_sha256(f.path), "size": 0} for f in files],
            "read_as": options.model_dump(mode="json"),
        }

    def run(self, kind, **fields):
        spec, job = load_job({"kind": kind, "model": "m"} | fields)
        outcome = run_job(job, spec, self)
        if outcome.draft is not None:
            records = {field: self._record(field) for field in spec.uploads()}
            known = Provenance(
                format=1, job="job", issued_at=0, model=records.pop("model"), datasets=records
            )
            self.statement = registry.complete(registry.BY_JOB[kind], outcome.draft, known)
        return outcome

    def use(self, files, field="model", **options):
        return self.add(field, listed(files), ModelOptions(**{"architecture": "none"} | options))

    def mark(self, **fields):
        """Of the model in use. Returns the result, and the copy's files."""
        known = self.fingerprints
        known.serial += 1
        outcome = self.run("fingerprint", **{"recipient": f"number {known.serial}"} | fields)
        commitment = FingerprintCommitment(**self.statement.predicate)
        known.by_id[known.own().id] = Issued(**dict(known.own()), commitment=commitment)
        if "probes" in fields:
            known.probe_sets[self.model_sha256("probes")] = self.dataset("probes")
        self.sources["original"] = self.sources["model"]
        return outcome.result, outcome.products["model"].files

    def mark_scores(self, **fields):
        """Of the model in use, on `probes`. The mark is then signed, and ready for a test."""
        outcome, key = self.run("mark_scores", probes="p", **fields), Ed25519PrivateKey.generate()
        [file], self.keys = outcome.products["mark"].files, [key.public_key()]
        with zipfile.ZipFile(file.path, "a") as archive:
            registry.BY_JOB["mark_scores"].enclose(archive, envelope.sign(self.statement, key))
        self.add_dataset("mark", file.path)
        return outcome

    def secret(self, result):
        return bytes.fromhex(self.fingerprints.issued(result.fingerprint).opening.secret)

    def certify(self, files, options=None, **fields):
        return self.use(files, **options or {}).run("certify_fingerprint", **fields).result

    def trace(self, files):
        return self.use(files).run("trace", original="o").result
