"""Fingerprints that were made alike, with their original, their probes and a suspect's files."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from certmark_core.data.dataset import Dataset
from certmark_core.data.messages import listing
from certmark_core.fingerprint.views import answers
from certmark_core.fingerprint.views.alignment import Alignment, align
from certmark_core.fingerprint.views.vectors import open_suspect
from certmark_core.graph.feeding import input_values
from certmark_core.graph.graph import Graph
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs
from certmark_core.models.read_model import read_model
from certmark_core.models.stored.opening import open_tensors
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.folders import INDEX_SUFFIX, SETTINGS, holds_weights, is_folder
from certmark_core.schemas.issued import FingerprintCommitment
from certmark_core.schemas.models import ModelOptions

_PROBE_VALUES_PER_SHARD = 1 << 20
# A suspect must not be able to stop its own trace by running out of time or memory.
_MOST_TIMES_THE_WORK = 20


def _has_index(names: Iterable[str]) -> bool:
    return any(name.endswith(INDEX_SUFFIX) for name in names)


@dataclass(frozen=True)
class Group:
    """What one group's views are made from."""

    inputs: Inputs
    made: FingerprintCommitment

    @cached_property
    def _options(self) -> ModelOptions:
        """What the original's reading found stands in `read_as` too, and reads it the same way."""
        return ModelOptions.model_validate(self.made.model.read_as, extra="ignore")

    @cached_property
    def _files(self) -> list[NamedFile]:
        """The original's weights, and an index only if it was committed with one.

        Any other file that is given beside them is the claimant's choice.
        """
        given, recorded = self.inputs.model_source("original")[0], self.made.model.files
        if is_folder(file.name for file in given):
            if _has_index(f.name for f in given) and _has_index(f.name for f in recorded):
                return list(given)  # Shards hold the same tensors under any names.
            given = [file for file in given if holds_weights(file.name)]
        if is_folder(file.name for file in recorded):
            recorded = tuple(file for file in recorded if holds_weights(file.name))
        if len(given) == 1:
            return [NamedFile("the original", given[0].path)]
        # Two files may have the same bytes, and each needs a path of its own.
        names = (file.name for file in sorted(recorded, key=lambda file: file.sha256))
        return list(map(NamedFile, names, sorted((f.path for f in given), key=file_sha256)))

    @cached_property
    def suspect(self) -> TensorFiles:
        return open_suspect(self.inputs.model_source("model")[0], self._options.checkpoint_key)

    @cached_property
    def candidates(self) -> dict[str, StoredTensor]:
        """All the suspect's tensors. Alignment picks by likeness, so no set of them can hide."""
        return {**self.suspect.beside, **self.suspect.tensors}

    def alignment(self) -> Alignment:
        original = open_tensors(self._files, self._options.checkpoint_key).tensors
        return align({name: original[name] for name in self.made.tensors}, self.candidates)

    @cached_property
    def probes(self) -> Dataset | None:
        record = self.made.datasets.get("probes")
        return None if record is None else self.inputs.fingerprints.probes(record)

    @cached_property
    def original_graph(self) -> Graph:
        return read_model(self._network_files(), self._options).graph.to(self.inputs.device)

    def _network_files(self) -> list[NamedFile]:
        """A folder is known by its weights alone, but its network also rests on the other files."""
        recorded = self.made.model.files
        if not is_folder(file.name for file in recorded):
            return self._files
        given = {file_sha256(f.path): f.path for f in self.inputs.model_source("original")[0]}
        needed = [
            file
            for file in recorded
            if holds_weights(file.name) or file.name.endswith((INDEX_SUFFIX, *SETTINGS))
        ]
        if changed := [file.name for file in needed if file.sha256 not in given]:
            cause = f"The original's folder has changed since, in: {listing(changed)}."
            raise InputError("other_files", cause, "Give it as it was.")
        return [NamedFile(file.name, given[file.sha256]) for file in needed]

    def suspect_graph(self) -> Graph:
        """Raises InputError unless it can answer as the original does."""
        key = None if self.suspect.key == "." else self.suspect.key
        options = self._options.model_copy(update={"checkpoint_key": key})
        graph = read_model(self.suspect.files, options).graph
        if graph.classes != self.original_graph.classes:
            raise InputError("other_classes", "It has another number of classes.", "")
        if answers.work_of(graph) > _MOST_TIMES_THE_WORK * answers.work_of(self.original_graph):
            raise InputError("too_large", "It takes far more work than the original.", "")
        return graph

    def probe_rows(self) -> list[slice]:
        assert self.probes is not None
        count = len(self.probes)
        parts = math.ceil(count * input_values(self.original_graph) / _PROBE_VALUES_PER_SHARD)
        size = math.ceil(count / min(parts, SHARDS_PER_ROUND))
        return [slice(start, start + size) for start in range(0, count, size)]
