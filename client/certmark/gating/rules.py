"""What a policy asks, and its decision on a model.

`Rules.check` decides offline from certificates. `Rules.certify` gets them from a service first.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from certmark import checking
from certmark.client import Client
from certmark.errors import CertmarkError
from certmark.gating.matching import Wanted, mismatches, objections
from certmark.gating.policy_file import read_policy
from certmark.gating.schema import BareWord, Check, ModelSource, Promotion
from certmark.gating.submitting import certify, find_dataset, find_property, first_copy
from certmark.local_files import (
    PathLike,
    Paths,
    dataset_files,
    model_files,
    served_columns,
    with_served_columns,
)
from certmark_core.certificates.envelope import CheckError, read_public_keys
from certmark_core.certificates.revocations import Revocations
from certmark_core.claims.departures import basis_of
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import file_sha256, joint_sha256
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec, Verdict
from certmark_core.schemas.statement import Statement

_NOT_COMPARED = (
    "WARNING: its model was compared with NOTHING, and may have been misread. Run the gate again, "
    "or ask its issuer to run `certmark recheck`."
)


@dataclass(frozen=True)
class Outcome:
    """One check. With no certificate that counts for it, `statement` is None and it fails.

    `certificate` is the id, or offline the name under which the envelope was given. `notes` say
    why others did not count, or what could not be checked. With any `objections`, it fails whatever
    its certificate's verdict.
    """

    check: Check
    certificate: str | None = None
    envelope: bytes | None = field(default=None, repr=False)
    statement: Statement | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    objections: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        if self.statement is None or self.objections:
            return False
        return bool(self.statement.predicate["verdict"] == "pass")


@dataclass(frozen=True)
class Decision:
    """True only for a pass. `refused` names each given certificate that did not hold up.

    `sha256` is of the model's files, and None if there were none to check.
    """

    model: str
    sha256: str | None
    outcomes: tuple[Outcome, ...]
    refused: tuple[str, ...] = ()
    revocations_checked: bool = False
    registry_note: str | None = None

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and all(o.passed for o in self.outcomes) and not self.refused

    @property
    def verdict(self) -> Verdict:
        return "pass" if self.passed else "fail"

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Rules:
    """It passes a model when every check passes. Paths in it start at `folder`."""

    model: ModelOptions
    checks: tuple[Check, ...]
    mlflow: Promotion
    folder: Path

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Raises InputError, with the line, for a policy that is misspelt or proves nothing."""
        fields, checks = read_policy(Path(path))
        folder = Path(path).absolute().parent
        return cls(_model_options(fields.model, folder), checks, fields.mlflow, folder)

    @property
    def digest(self) -> str:
        """Of what it asks, so comments, layout and the checks' names do not change it."""
        asked = (self.model, *self.checks)
        parts = (part.model_dump_json(exclude_defaults=True, exclude={"name"}) for part in asked)
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def requests(self, client: Client) -> list[JobSpec]:
        """Each check's job, with the ids of its data sets and no model yet."""
        specs: list[JobSpec] = []
        for check in self.checks:
            wanted, ids = self._wanted(check), {}
            if "property" in wanted:
                ids["property"] = find_property(client, wanted.pop("property"), self.folder).id
            found = {f: find_dataset(client, w, self.folder) for f, w in wanted.items()}
            drawn = "triggers" not in found or found["triggers"].labels == "committed"
            if not (drawn or check.allow_uploaded_labels):
                raise InputError(
                    "uploaded_labels",
                    f"The service did not draw the labels of {str(check.data['triggers'])!r}, and "
                    "ordinary images with their true labels would pass any good classifier.",
                    "Use triggers from `certmark make-triggers`, or if you know these to be a "
                    "watermark, put `allow_uploaded_labels = true` in the check.",
                )
            ids |= {f: view.id for f, view in found.items()}
            specs.append(check.spec.model_copy(update=ids))
        return specs

    def certify(self, model: Paths, requests: Sequence[JobSpec], client: Client) -> Decision:
        """Run the `requests` on the model's files, and judge the certificates as `check` does."""
        try:
            checking.require_no_strangers(model)
        except CheckError as error:
            raise CertmarkError("wrong_certificate", str(error)) from None
        needs_graph = any(spec.needs_graph for spec in requests)
        upload = (client.upload_model if needs_graph else client.upload_tensors)(model, self.model)
        uploaded = {"model": first_copy(upload, client.models(sha256=upload.sha256)).id}
        ids = certify(client, [spec.model_copy(update=uploaded) for spec in requests])
        envelopes = {id: client.envelope(id) for id in ids}
        # The list comes first, so that the key that signed it is among those that follow.
        revocations = client.revocations()
        decision = self.check(envelopes, client.public_keys(), model, revocations=revocations)
        unanswered = [note for o in decision.outcomes if o.statement is None for note in o.notes]
        if problems := (*decision.refused, *unanswered):
            detail = f"The service's certificates do not answer the policy. {problems[0]}"
            raise CertmarkError("wrong_certificate", detail)
        # The service has just said which data set each name stands for.
        return replace(decision, outcomes=tuple(replace(o, notes=()) for o in decision.outcomes))

    def check(
        self,
        envelopes: Mapping[str, bytes] | Sequence[bytes],
        public_keys: bytes,
        model: Paths,
        *,
        revocations: bytes | None = None,
    ) -> Decision:
        """Decide offline, from signed certificates and the model's files.

        One certificate that is forged, revoked or about another model fails the whole decision.
        With an empty `model`, the certificates need only be about the same model as each other.
        """
        if revocations is not None:
            _require_usable(revocations, public_keys)
        files = model_files(model)
        if not isinstance(envelopes, Mapping):
            envelopes = {f"certificate {n}": envelope for n, envelope in enumerate(envelopes, 1)}
        genuine, refused = {}, []
        for name, envelope in envelopes.items():
            try:
                genuine[name] = checking.check_certificate(
                    envelope, public_keys, model, revocations=revocations
                ).statement
            except CheckError as error:
                refused.append(f"{name}: {error}")
        if len({statement.predicate["model"]["sha256"] for statement in genuine.values()}) > 1:
            refused.append("the certificates: They are about different models.")
        columns = served_columns(model)
        readings = self.model, with_served_columns(model, self.model)
        outcomes = (self._judge(c, genuine, envelopes, readings, columns) for c in self.checks)
        sha256 = joint_sha256([file_sha256(file.path) for file in files]) if files else None
        name = files[0].name if files else ""
        return Decision(name, sha256, tuple(outcomes), tuple(refused), revocations is not None)

    def _wanted(self, check: Check) -> dict[str, Wanted]:
        return {name: Wanted.of(source, self.folder) for name, source in check.data.items()}

    def _judge(
        self,
        check: Check,
        genuine: Mapping[str, Statement],
        envelopes: Mapping[str, bytes],
        readings: Sequence[ModelOptions],
        columns: tuple[str, ...] | None,
    ) -> Outcome:
        """A certificate's model must have been read with one of the `readings`.

        `columns` are those of its MLflow signature.
        """
        wanted = self._wanted(check)
        against = {
            name: min((mismatches(statement, check, wanted, each) for each in readings), key=len)
            for name, statement in genuine.items()
        }
        counting = [name for name, found in against.items() if not found]
        if not counting:
            notes = (f"{n} does not count: {'; '.join(found)}." for n, found in against.items())
            return Outcome(check, notes=tuple(notes))
        # Of several tries a fail decides, since keeping the best would multiply alpha.
        # A search that merely ran out of time is no fail of that sort.
        tries = [n for n in counting if genuine[n].predicate.get("status") != "unknown"] or counting
        name = min(tries, key=lambda each: genuine[each].predicate["verdict"] == "pass")
        records = genuine[name].predicate["datasets"]
        doubts = tuple(
            f"`{role}` was matched by name alone, and another project or a later upload can have "
            f"that name. To be exact, name it in the policy by its id, here {records[role]['id']}."
            for role, source in wanted.items()
            if source.is_only_a_name
        )
        doubts += tuple(
            f"`{role}` was taken for the files {str(each.source)!r} beside the policy, and not for "
            'an upload of that name. To be exact, write `{ path = "…" }` or `{ name = "…" }`.'
            for role, each in wanted.items()
            if isinstance(each.source, BareWord)
        )
        compared = basis_of(genuine[name].predicate["model"]["read_as"]).compared_with
        if CERTIFICATES[check.spec.kind].runs_model and not compared:
            doubts = (*doubts, _NOT_COMPARED)
        objected = tuple(objections(genuine[name], check, self.model, columns))
        return Outcome(check, name, envelopes[name], genuine[name], doubts, objected)


def _model_options(source: ModelSource, folder: Path) -> ModelOptions:
    """With what `features` gives, so that certificates are held to the names and numbers in it."""
    if source.features is None:
        return source.options
    from certmark_core.data.feature_options import with_features  # It imports every reader.

    if not (path := folder / Path(source.features).expanduser()).exists():
        cause = f"The policy's `features`, {path}, does not exist."
        raise InputError("bad_policy", cause, "Paths start at the policy's folder.")
    with dataset_files(path) as files:
        return with_features(source.options, files, source.take)


def _require_usable(revocations: bytes, public_keys: bytes) -> None:
    """A list that a failed download left empty says nothing about the model, so it is no `fail`."""
    try:
        Revocations.opened(revocations, read_public_keys(public_keys))
    except CheckError as error:
        raise InputError("bad_revocations", str(error), "Until then there is no verdict.") from None
