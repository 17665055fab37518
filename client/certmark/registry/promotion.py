"""Gate one version, record the verdict on it, and move the alias if it passed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from certmark.client import Client
from certmark.errors import CertmarkError, JobFailedError, RegistryError, ServiceError
from certmark.gating.rules import Decision, Rules
from certmark.local_files import network_file
from certmark.registry.model_versions import ModelVersion, Registry, open_registry, uri_of
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.spec import JobSpec

REVOKED = "revoked"


def _stamp(policy: Rules, version: ModelVersion) -> str:
    """MLflow copies tags along with a version, so the stamp says which version it was put on."""
    facts = [policy.digest, policy.mlflow.alias, uri_of(version), version.creation_timestamp]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def is_gated(policy: Rules, registry: Registry, version: ModelVersion) -> bool:
    """A version that was taken back stays so, even under a changed policy, until someone asks."""
    tags = registry.tags(version)
    return tags.get("gated") == _stamp(policy, version) or tags.get("verdict") == REVOKED


def _reason(error: Exception) -> str:
    """A job's error may quote the data, and more people can read the registry than the data."""
    if isinstance(error, JobFailedError):
        return f"A job failed as `{error.code}`. Run `certmark gate` on this version to see why."
    return str(error)[:2000]


def _is_outage(error: InputError | CertmarkError) -> bool:
    """Whether the same version could get a verdict later, with no setting changed."""
    if isinstance(error, ServiceError):
        return error.status not in (413, 422) or error.code == "too_slow"
    return isinstance(error, RegistryError) or error.code == "disk_full"


def _tags(policy: Rules, result: Decision | Exception) -> dict[str, str | None]:
    tags: dict[str, str | None]
    if isinstance(result, Decision):
        certificates = " ".join(str(outcome.certificate) for outcome in result.outcomes)
        tags = {"certificate": certificates, "sha256": result.sha256, "error": None}
    else:
        tags = {"certificate": None, "sha256": None, "error": _reason(result)}
    # Whoever sees the new verdict sees its grounds too.
    tags["policy"] = policy.digest
    tags["verdict"] = result.verdict if isinstance(result, Decision) else "error"
    return tags


def gate_uri(policy: Rules, uri: str, client: Client) -> Decision:
    registry = open_registry()
    version = registry.version(uri)
    return gate_version(
        policy, policy.requests(client), registry, version, client, may_go_back=True
    )


def gate_version(
    policy: Rules,
    requests: Sequence[JobSpec],
    registry: Registry,
    version: ModelVersion,
    client: Client,
    *,
    may_go_back: bool,
) -> Decision:
    """Safe to repeat. The stamp comes last, so a version left half done is taken up again."""
    stamp: dict[str, str | None] = {"gated": _stamp(policy, version)}
    try:
        with registry.downloaded(version) as folder:
            network_file(folder)  # It refuses any folder that is not an MLflow model's.
            decision = policy.certify(folder, requests, client)
    except (InputError, CertmarkError) as error:
        if not _is_outage(error):
            with registry.recording:
                registry.tag(registry.unchanged(version), _tags(policy, error) | stamp)
        raise
    with registry.recording:
        version = registry.unchanged(version)
        registry.tag(version, _tags(policy, decision))
        note = _promote(registry, version, policy.mlflow.alias, decision.passed, may_go_back)
        registry.tag(version, stamp)
    return replace(decision, model=uri_of(version), registry_note=f"Tagged the version. {note}")


def _promote(
    registry: Registry, version: ModelVersion, alias: str | None, passed: bool, may_go_back: bool
) -> str:
    if alias is None:
        return "No alias is named, so none was moved."
    holder, number = registry.holder(version.name, alias), int(version.version)
    if not passed and holder == number:
        return f"It failed, but still has the alias {alias} from before: move that yourself."
    if not passed:
        return f"It did not get the alias {alias}."
    if holder is not None and holder > number and not may_go_back:
        return f"The alias {alias} stays on the newer version {holder}."
    registry.move_alias(version, alias)
    return f"The alias {alias} is now on version {number}."
