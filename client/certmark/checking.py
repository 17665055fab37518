"""Offline checks. They need the service's public key, and nothing else of it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark.errors import full_package_needed
from certmark.local_files import (
    PathLike,
    Paths,
    hub_folder,
    model_files,
    only_numbers,
    served_columns,
)
from certmark_core.certificates.envelope import CheckError, expect, key_id, read_public_keys
from certmark_core.certificates.revocations import Revocations
from certmark_core.claims import registry
from certmark_core.claims.fingerprint.evidence import TraceEvidence, open_evidence
from certmark_core.claims.kinds import Json
from certmark_core.claims.ownership.evidence import Evidence, check_evidence, envelope_in
from certmark_core.claims.scores import evidence as scores
from certmark_core.data.messages import listing
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.files import NamedFile, base_name, file_sha256
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.models import MAX_FEATURE_NAMES
from certmark_core.schemas.scores import MarkCommitment

Checked = TypeVar("Checked")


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
    digests = {file: file_sha256(file.path) for file in model_files(model)}
    checked = registry.check_certificate(envelope, keys, digests.values())
    _require_same_names(checked.statement.predicate["model"], digests)
    require_no_strangers(model)
    if columns := served_columns(model):
        _require_columns(checked.statement.predicate, columns)
    return checked


def _require_columns(predicate: Json, columns: tuple[str, ...]) -> None:
    """Data that has no names for its columns is in the network's own order, as requests end up."""
    names = predicate["model"]["read_as"].get("feature_names")
    if only_numbers(columns, names):
        return
    warned = {each["code"] for each in predicate["warnings"]}
    is_shown = tuple(names) == columns if names else "feature_order" not in warned
    expect(
        is_shown and "names_dropped" not in warned,
        f"MLflow gives the model the columns {listing(columns)}, in that order, and the "
        "certificate does not show that order. Certify the MLflow folder itself. Give images, or "
        f"over {MAX_FEATURE_NAMES:,} columns, as arrays in that order.",
    )


def require_no_strangers(model: Paths) -> None:
    """Raise CheckError for a folder that holds more than a certificate can be about."""
    if (folder := hub_folder(model)) and (others := folder.strangers):
        raise CheckError(
            f"The folder also holds files that no certificate covers, and that a loader or a "
            f"recipient might take for a part of the model: {listing(others)}. Remove them."
        )


def _require_same_names(signed: Json, digests: Mapping[NamedFile, str]) -> None:
    """Among several files, the names say which part each plays."""
    theirs = {(file["name"], file["sha256"]) for file in signed["files"]}
    if digests and is_folder(name for name, _ in theirs):
        ours = {(file.name, digest) for file, digest in digests.items()}
        expect(ours == theirs, "The model's files had other names, and loaders go by name.")
    elif len(digests) > 1 and signed["read_as"]["format"] == "onnx":
        ours = {(base_name(file.name), digest) for file, digest in digests.items()}
        renamed = ours ^ {(base_name(name), digest) for name, digest in theirs}
        is_graph = len(renamed) <= 2 and all(n.lower().endswith(".onnx") for n, _ in renamed)
        expect(is_graph, "The model's files had other names, and ONNX finds its weights by name.")
    _require_weights_in_place(signed, digests)


def _require_weights_in_place(signed: Json, digests: Mapping[NamedFile, str]) -> None:
    """A runtime follows the graph's own paths from its folder, whichever files the user named."""
    by_name = {file["name"]: file["sha256"] for file in signed["files"]}
    places = {at: by_name[name] for at, name in signed["read_as"].get("external_data", {}).items()}
    known = {file.path: digest for file, digest in digests.items()}
    graphs = [path for path, digest in known.items() if digest not in places.values()]
    if is_folder(by_name):
        graphs = [path for path in graphs if path.suffix.lower() == ".onnx"]
    for graph, (location, digest) in product(graphs, places.items()):
        path = graph.parent / location
        expect(
            path.is_file() and (known.get(path) or file_sha256(path)) == digest,
            f"{graph.name} keeps weights at {location!r}, and the certified file is not there.",
        )


def check_claim(
    evidence: PathLike, public_keys: bytes, *, revocations: bytes | None = None
) -> tuple[Evidence, Commitment]:
    """Raise CheckError unless an evidence.zip holds up.

    Then hold the evidence's `p_value` to a significance of your own: its `decision` answers the
    one that the claimant chose.
    """
    return _while_standing(check_evidence, Path(evidence), public_keys, revocations)


def check_scores(
    evidence: PathLike, public_keys: bytes, *, revocations: bytes | None = None
) -> tuple[scores.ScoresEvidence, MarkCommitment]:
    """As `check_claim`, for the evidence.zip of `verify_scores`. It ranks all the keys again.

    Multiply the `p_value` by n(n + 1), where n is the `mark_number`, since a claimant may have
    drawn marks until one was lucky.
    """
    return _while_standing(scores.check_evidence, Path(evidence), public_keys, revocations)


def _while_standing(
    check: Callable[[Path, Sequence[Ed25519PublicKey]], Checked],
    evidence: Path,
    public_keys: bytes,
    revocations: bytes | None,
) -> Checked:
    keys = read_public_keys(public_keys)
    checked = check(evidence, keys)
    if revocations is None:
        return checked
    listed = Revocations.opened(revocations, keys)
    listed.require_standing(envelope_in(evidence), keys)
    try:
        return check(evidence, listed.standing(keys))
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
        if checked.model is None:
            raise CheckError("It is about an endpoint, and not about any file.")
        digests = {file: file_sha256(file.path) for file in files}
        is_same = set(digests.values()) == {file.sha256 for file in checked.model.files}
        expect(is_same, "It is about another suspect: the SHA-256 differs.")
        # Whoever knows a key can build a score by swapping the names of an innocent model's files.
        _require_same_names(checked.model.model_dump(), digests)
        with full_package_needed():
            from certmark_core.fingerprint.scoring import require_same_scores

        for each in checked.named:
            require_same_scores(files, each, openings[each.fingerprint])
    return checked
