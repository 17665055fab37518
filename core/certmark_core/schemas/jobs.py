"""Every kind of job that a user can submit."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter

from certmark_core.schemas.attack import Attack
from certmark_core.schemas.embed import Embed
from certmark_core.schemas.fingerprint import CertifyFingerprint, Fingerprint, Trace
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.schemas.inspection import Inspect, Recheck
from certmark_core.schemas.ownership import VerifyOwnership
from certmark_core.schemas.properties import CertifyProperty
from certmark_core.schemas.scores import MarkScores, VerifyScores
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.train_robust import TrainRobust
from certmark_core.schemas.triggers import MakeTriggers
from certmark_core.schemas.watermark import CertifyWatermark

AnyJobSpec = (
    CertifyWatermark
    | MakeTriggers
    | Embed
    | Attack
    | VerifyOwnership
    | CertifyInputs
    | CertifyProperty
    | TrainRobust
    | Inspect
    | Recheck
    | Fingerprint
    | CertifyFingerprint
    | Trace
    | MarkScores
    | VerifyScores
)

SPECS: dict[str, type[JobSpec]] = {
    spec.model_fields["kind"].default: spec for spec in get_args(AnyJobSpec)
}

_ADAPTER: TypeAdapter[AnyJobSpec] = TypeAdapter(Annotated[AnyJobSpec, Field(discriminator="kind")])


def parse_spec(fields: Mapping[str, Any]) -> AnyJobSpec:
    return _ADAPTER.validate_python(fields)
