"""What the OpenAPI document says beyond the routes: an introduction, examples and results.

The page at /docs replaces each `<newest …>` with an id from the project, as it sends a request.
"""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from fastapi.openapi.models import Example

from certmark_app.outcomes import OUTCOMES
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.jobs import SPECS
from certmark_core.schemas.views import JobView

INTRODUCTION = """
**Keys.** Press *Authorize*, and paste an API key. `certmark serve` says where the first one is. A
program sends it as `Authorization: Bearer KEY`. An owner's key can do all that is here. A
pipeline's can upload and certify, and gets 403 for the rest.

**The order of calls:**

1. `POST /v1/models` and `POST /v1/datasets` store your files, and answer with an `id`. Choose a
   file, and leave the other fields empty unless you need them.
2. `GET /v1/models/{id}?wait=30` says `ready`, or why it was `rejected`.
3. `POST /v1/jobs` starts a job on those ids. Its examples are in an order that works.
4. `GET /v1/jobs/{id}?wait=30` gives the `result`, once the `status` is `succeeded`.
5. `GET /v1/certificates/{id}/envelope` gives what was signed, and `/report` says it in words.

On this page, `<newest model>` and the like stand for ids, and are filled in as you press *Execute*.
"""

_MODEL, _DATA = {"model": "<newest model>"}, "<newest data set>"
_TRIGGERS = {"triggers": "<newest triggers>"}
_JOBS: dict[str, dict[str, Any]] = {
    "inspect": _MODEL | {"dataset": _DATA},
    "fingerprint": _MODEL | {"recipient": "Acme", "strength": 0.2},
    "certify_fingerprint": {"model": "<newest copy>", "require": {"relative_radius": 0.01}},
    "trace": {"model": "<newest copy>", "original": "<newest original>"},
    "make_triggers": _MODEL,
    "embed": _MODEL | _TRIGGERS | {"dataset": _DATA},
    "certify_watermark": _MODEL | _TRIGGERS | {"require": {"ownership_radius": 0.01}},
    "recheck": {"certificate": "<newest watermark certificate>"} | _MODEL | _TRIGGERS,
    "attack": _MODEL | _TRIGGERS | {"attack": "finetune", "dataset": _DATA, "epochs": 1},
    "verify_ownership": _MODEL | _TRIGGERS,
    "train_robust": _MODEL | {"dataset": _DATA, "recipe": "at", "epsilon": 0.01, "epochs": 1},
    "certify_inputs": _MODEL | {"dataset": _DATA, "epsilon": 0.01, "sample": 100},
    "certify_property": _MODEL | {"property": "<newest property>"},
    "mark_scores": _MODEL | {"probes": _DATA},
    "verify_scores": _MODEL | {"mark": "<newest mark>"},
}

JOB_EXAMPLES = {
    kind: Example(summary=kind, description=SPECS[kind].__doc__, value={"kind": kind} | fields)
    for kind, fields in _JOBS.items()
}

if TYPE_CHECKING:
    AnyResult = Any
else:
    AnyResult = reduce(
        or_, [*(kind.result for kind in CERTIFICATES.values()), *(s for s, _ in OUTCOMES.values())]
    )


class Job(JobView[AnyResult]):
    """Its `result` is of the schema that goes with its `kind`."""
