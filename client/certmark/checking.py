"""Offline checks. They need the service's public key, and nothing else of it."""

from pathlib import Path

from certmark.errors import full_package_needed
from certmark.local_files import PathLike, Paths, model_files
from certmark_core.certificates.envelope import CheckError, expect, key_id, read_public_keys
from certmark_core.certificates.revocations import Revocations
from certmark_core.claims import registry
from certmark_core.claims.fingerprint.evidence import TraceEvidence, open_evidence
from certmark_core.claims.ownership.evidence import Evidence, check_evidence, envelope_in
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.files import NamedFile, base_name, file_sha256
from certmark_core.schemas.folders import is_folder


def check_certificate(
    envelope: bytes, public_keys: bytes, model: Paths = (), *, revocations: bytes | None = None
) -> registry.CheckedCertificate:
    """Raise CheckError unless the certificate is genuine, and about `model` if that is given.

    `revocations` is the service's signed list, which must name neither the certificate nor its key.
    A `fail` is signed too, so returning is not a pass: read the answer's `verdict`.
    """
    keys = read_public_keys(public_keys)
    if revocations is not None:
        Revocations.opened(revocations, keys).require_standing(envelope, keys)
    files = model_files(model)
    ours = {(base_name(file.name), file_sha256(file.path)) for file in files}
    checked = registry.check_certificate(envelope, keys, [digest for _, digest in ours])
    signed = checked.statement.predicate["model"]
    if is_folder(files):
        named = {(base_name(file["name"]), file["sha256"]) for file in signed["files"]}
        expect(ours == named, "The model's files had other names, and loaders go by name.")
    if len(ours) > 1 and signed["read_as"]["format"] == "onnx":
        renamed = ours ^ {(base_name(file["name"]), file["sha256"]) for file in signed["files"]}
        is_graph = len(renamed) <= 2 and all(n.lower().endswith(".onnx") for n, _ in renamed)
        expect(is_graph, "The model's files had other names, and ONNX finds its weights by name.")
    return checked


def check_claim(
    evidence: PathLike, public_keys: bytes, *, revocations: bytes | None = None
) -> tuple[Evidence, Commitment]:
    """Raise CheckError unless an evidence.zip holds up.

    Then hold the evidence's `p_value` to a significance of your own: its `decision` answers the
    one that the claimant chose.
    """
    keys = read_public_keys(public_keys)
    checked = check_evidence(Path(evidence), keys)
    if revocations is None:
        return checked
    listed = Revocations.opened(revocations, keys)
    listed.require_standing(envelope_in(Path(evidence)), keys)
    try:
        return check_evidence(Path(evidence), listed.standing(keys))
    except CheckError as error:
        raise CheckError("The key that signed its commitment was revoked.") from error


def check_trace(
    evidence: PathLike, public_keys: bytes, suspect: Paths = (), *, revocations: bytes | None = None
) -> TraceEvidence:
    """Raise CheckError unless a trace's evidence.zip holds up.

    Given the `suspect`'s files, it also works out the `values` and `signs` scores again, which
    takes the full package. Then hold each named `log10_p` to a significance of your own.
    """
    keys = read_public_keys(public_keys)
    checked, openings, envelope = open_evidence(Path(evidence), keys)
    if revocations is not None:
        listed = Revocations.opened(revocations, keys)
        listed.require_standing(envelope, keys)
        revoked = set(map(key_id, keys)) - set(map(key_id, listed.standing(keys)))
        importers = {each.imported_from for each in checked.named}
        expect(revoked.isdisjoint(importers), "The key that signed its commitment was revoked.")
    if files := model_files(suspect):
        by_digest = {file_sha256(file.path): file.path for file in files}
        is_same = by_digest.keys() == {file.sha256 for file in checked.model.files}
        expect(is_same, "It is about another suspect: the SHA-256 differs.")
        with full_package_needed():
            from certmark_core.fingerprint.scoring import require_same_scores

        signed = [NamedFile(file.name, by_digest[file.sha256]) for file in checked.model.files]
        for each in checked.named:
            require_same_scores(signed, each, openings[each.fingerprint])
    return checked
