"""Take the verdict and the alias back from a version whose certificate was revoked."""

import logging
import re

from certmark.client import Client
from certmark.errors import ServiceError
from certmark.gating.rules import Rules
from certmark.registry.model_versions import ModelVersion, Registry, uri_of
from certmark.registry.promotion import REVOKED
from certmark_core.certificates.envelope import read_unverified

log = logging.getLogger(__name__)


class RevokedCertificates:
    """Asks the service about each certificate once, and again after any revocation."""

    def __init__(self) -> None:
        self._listed: object = None
        self._is_revoked: dict[str, bool] = {}

    def refresh(self, client: Client) -> None:
        """A service whose own key was revoked signs no list, and then nothing is remembered."""
        try:
            predicate = read_unverified(client.revocations()).predicate
            listed = predicate["keys"], predicate["jobs"]
        except ServiceError:
            listed = None
        if listed is None or listed != self._listed:
            self._is_revoked.clear()
        self._listed = listed

    def among(self, certificates: list[str], client: Client) -> list[str]:
        """The service counts a certificate as revoked with any key that it rests on."""
        for each in certificates:
            if each not in self._is_revoked:
                self._is_revoked[each] = _is_revoked(each, client)
        return [each for each in certificates if self._is_revoked[each]]


def _is_revoked(certificate: str, client: Client) -> bool:
    try:
        return client.certificate(certificate).revoked is not None
    except ServiceError as error:
        if error.code != "not_found":
            raise
    log.warning("%s is not in the watcher's project, so a revocation goes unseen.", certificate)
    return False


def _certificates(registry: Registry, version: ModelVersion) -> list[str]:
    lists = (text for key, text in registry.tags(version).items() if key.startswith("certificate"))
    return re.findall("certificate_[0-9a-f]{28}", " ".join(lists))


def take_back_if_revoked(
    policy: Rules,
    registry: Registry,
    version: ModelVersion,
    client: Client,
    known: RevokedCertificates,
) -> bool:
    """Whether the version was taken back.

    Safe to repeat: the certificates' tag goes last, so a version left half done is found again.
    The owner's reason is not copied, since more people can read the registry than the project.
    """
    if not known.among(_certificates(registry, version), client):
        return False
    with registry.recording:
        version = registry.unchanged(version)  # It may have been gated again since it was listed.
        if not (revoked := known.among(_certificates(registry, version), client)):
            return registry.tags(version).get("verdict") == REVOKED
        error = f"{revoked[0]} was revoked. Run `certmark gate` on this version to certify it anew."
        registry.tag(version, {"verdict": REVOKED, "error": error})
        alias = policy.mlflow.alias
        if alias is not None and registry.holder(version.name, alias) == int(version.version):
            registry.remove_alias(version.name, alias)
        registry.tag(version, {"certificate": None})
    log.warning("%r was taken back. %s", uri_of(version), error)
    return True
