"""The Python client of certmark. Importing it loads neither torch nor the service."""

from certmark.auditing import audit
from certmark.checking import check_certificate, check_claim, check_scores, check_trace
from certmark.client import Client
from certmark.connecting import connect, embedded
from certmark.errors import (
    CertmarkError,
    JobFailedError,
    RegistryError,
    ServiceError,
    UploadRejectedError,
)
from certmark.gating.rules import Decision
from certmark.policy import Policy
from certmark_core.certificates.envelope import CheckError
from certmark_core.noise.smoothed_model import SmoothedModel
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.fingerprint import FingerprintRequirement
from certmark_core.schemas.inputs import InputRequirement
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.ownership import Prediction
from certmark_core.schemas.watermark import Requirement

__all__ = [
    "CertmarkError",
    "CheckError",
    "Client",
    "DatasetOptions",
    "Decision",
    "FingerprintRequirement",
    "InputError",
    "InputRequirement",
    "JobFailedError",
    "ModelOptions",
    "Policy",
    "Prediction",
    "RegistryError",
    "Requirement",
    "ServiceError",
    "SmoothedModel",
    "UploadRejectedError",
    "audit",
    "check_certificate",
    "check_claim",
    "check_scores",
    "check_trace",
    "connect",
    "embedded",
]
