"""Run a job kind in this process, round by round, as workers would."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import torch

from certmark_core.data.read_dataset import read_dataset
from certmark_core.data.vnnlib import read_property
from certmark_core.jobs.protocol import Finished, Round, load_job
from certmark_core.jobs.read_upload import model_reading
from certmark_core.models.read_model import read_model
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile, file_sha256, joint_sha256
from certmark_core.schemas.folders import weights_sha256
from certmark_core.schemas.issued import Drawn, Opening
from certmark_core.schemas.models import ModelOptions


class LocalFingerprints:
    """A project's fingerprints. Each secret follows from its serial number, so tests repeat."""

    def __init__(self, sources):
        self.sources = sources
        self.may_score, self.serial, self.by_id, self.probe_sets = True, 0, {}, {}

    def own(self):
        secret = hashlib.sha256(str(self.serial).encode()).hexdigest()
        opening = Opening(secret=secret, salt="0" * 64)
        return Drawn(id=f"fingerprint_{self.serial:028x}", serial=self.serial, opening=opening)

    def issued(self, fingerprint_id):
        return self.by_id[fingerprint_id]

    def of_original(self, field):
        files = self.sources[field][0] if field else ()
        digest = weights_sha256({"name": f.name, "sha256": file_sha256(f.path)} for f in files)
        return [
            i for i, f in self.by_id.items() if not field or f.commitment.original_sha256 == digest
        ]

    def including_untrusted(self):
        return self

    def with_landmark(self, digests):
        return [i for i, f in self.by_id.items() if f.commitment.landmark in digests]

    def probes(self, record):
        return self.probe_sets.get(record.sha256)


class LocalInputs:
    """Uploads by the spec's field names. Files live under `root`."""

    def __init__(self, root, seed=1, device="cpu"):
        self.root, self.seed, self.device = Path(root), seed, torch.device(device)
        self.folder = self.root
        self.sources, self.read, self.commitments, self.certificates = {}, {}, {}, {}
        self.fingerprints, self.keys = LocalFingerprints(self.sources), []

    def add(self, field, files, options):
        self.sources[field] = files, options
        if isinstance(options, ModelOptions):
            reading, model = model_reading(files, options, lambda: read_model(files, options))
            self.read[field] = model or reading.info
        else:
            self.read[field] = read_dataset(files, options)
        return self

    def add_model(self, path, field="model", **options):
        return self.add(field, [NamedFile(path.name, path)], ModelOptions(**options))

    def add_dataset(self, field, path, **options):
        return self.add(field, [NamedFile(path.name, path)], DatasetOptions(**options))

    def add_any_model(self, path, **options):
        files, options = self.sources["model"] = (
            [NamedFile(path.name, path)],
            ModelOptions(**options),
        )
        self.read["model"] = read_model(files, options, as_classifier=False)
        return self

    def add_property(self, path):
        self.read["property"] = read_property([NamedFile(path.name, path)])
        return self

    def model(self, field):
        return self.read[field]

    dataset = any_model = property_of = model

    def model_source(self, field):
        return self.sources[field]

    def model_sha256(self, field):
        return joint_sha256([file_sha256(file.path) for file in self.sources[field][0]])

    def dataset_files(self, field):
        return self.sources[field][0]

    def commitment(self, field):
        return self.commitments.get(field)

    def trusted_keys(self):
        return self.keys

    def certificate(self, field):
        return self.certificates[field]

    def keep(self, path, is_final=False):
        return shutil.copy(path, tempfile.mkdtemp(dir=self.root))

    def fetch(self, key):
        return Path(key)

    def fresh(self):
        self.folder = Path(tempfile.mkdtemp(dir=self.root))
        return self


def stored(value):
    """What the database would give back."""
    return json.loads(json.dumps(value, allow_nan=False))


def run_job(kind, spec, inputs):
    """The job's `Outcome`."""
    step = kind.advance(spec, inputs.fresh(), None)
    while isinstance(step, Round):
        for key in step.discard:
            Path(key).unlink()
        answers = []
        for shard in step.shards:
            answers.append(stored(kind.run(spec, stored(shard), inputs.fresh())))
            if kind.ends_round and kind.ends_round(answers[-1]):
                break
        step = kind.advance(spec, inputs.fresh(), Finished(stored(step.state), answers))
    return step


def run_request(fields, inputs):
    """The `Outcome` of the job that `fields` ask for."""
    spec, kind = load_job(fields)
    return run_job(kind, spec, inputs)
