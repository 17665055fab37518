"""The `fingerprint` job: make one recipient's copy.

With no data it only writes the copy. With data it first repairs and tests each strength that it
tries: with a throwaway key while it searches, and last with the real one.
"""

from certmark_core.jobs.fingerprint import trying, writing
from certmark_core.jobs.fingerprint.notes import Notes, begin
from certmark_core.jobs.protocol import Inputs
from certmark_core.jobs.stages import Stage, staged_kind
from certmark_core.schemas.fingerprint import Fingerprint


def _stage(spec: Fingerprint, notes: Notes, inputs: Inputs) -> Stage[Fingerprint]:
    if notes.stage == "write":
        return Stage(writing.stage(spec, notes, inputs), (0.9 * bool(notes.tries), 0.99))
    # The number of tries is not known beforehand, so each takes a share of what is left.
    share = 0.25 if spec.strength == "auto" else 1.0
    start, end = (0.9 * (1 - (1 - share) ** done) for done in (notes.tries, notes.tries + 1))
    if notes.stage == "repair":
        return Stage(trying.repair(spec, notes, inputs), (start, end))
    return Stage(trying.test(spec, notes, inputs), (end, end))


KIND = staged_kind(Notes, begin, _stage)
