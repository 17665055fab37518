"""A job's seed. A question that ends in a verdict keeps the first seed that it was given.

With a new seed for each try, a caller could watch a job, cancel it and ask again until the noise
was kind, and the chance of a false pass would be α times the number of tries.

A certificate publishes its seed, and a model can be fitted to known draws. So a question holds all
that its asker can choose about the answer, and its seed is drawn after all of that is fixed.

A database may be thrown away after each try, as on a CI runner. So a first seed is derived from the
question and a secret that lasts as long as the signing key, and is stored to outlast that key too.
"""

import hashlib
import hmac
import json
import secrets
from collections import Counter
from collections.abc import Callable

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_core.schemas.files import base_name, joint_sha256, without_zip
from certmark_core.schemas.folders import read_files
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.ownership import VerifyOwnership
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store.database import insert
from certmark_store.errors import ConflictError
from certmark_store.heartbeat import live_devices
from certmark_store.lookup import find_certificate, find_upload
from certmark_store.tables import Job, JobInput, Json, Project, QuestionSeed, Upload

# Spelling one of these out may change nothing, and must not buy new draws. So they are no part of
# a question, and `_for_reading` goes by the effect that they turn out to have.
_OFTEN_IDLE = ("architecture", "activation", "checkpoint_key", "input_shape")


def for_job(
    session: Session, project: str, spec: JobSpec, secret: bytes | None = None
) -> tuple[str, str | None]:
    """128 bits in decimal: new ones, or those of the project's first identical question.

    Nobody can predict new ones without `secret`. If that is None, they are random. With them comes
    the device that the job must run on, if there is one.
    """
    fresh = str(secrets.randbits(128))
    if not _gives_verdict(spec):
        return fresh, spec.device
    seed, first = _first_seed(session, project, spec, fresh, secret)
    if not isinstance(spec, CertifyWatermark | VerifyOwnership):
        return seed, spec.device
    return seed, _same_device(session, spec.device, first)


def _same_device(session: Session, asked: str | None, first: str | None) -> str | None:
    """A seed draws other noise on a GPU, so a choice of device would be a second try."""
    is_idle = asked == "cpu" and first is None and "cuda" not in live_devices(session)
    if asked not in (None, first) and not is_idle:
        raise ConflictError(
            "device_fixed",
            "This question was asked before with another `device`, or with none. A change of "
            "device would draw new noise for the same verdict.",
            "Leave `device` out.",
        )
    return asked or first


def after_reading(session: Session, upload: Upload) -> None:
    """Settle the seeds and devices of the jobs that waited for this upload's reading.

    Only now is it known which committed set a file of triggers holds, and which of a model's
    options chose anything, in its files or in a table's columns. None of those jobs has started.
    """
    uses = Job.id.in_(select(JobInput.job_id).filter_by(upload_id=upload.id))
    waiting = select(Job).where(uses).filter_by(status="queued", reads=None)
    for job in session.scalars(waiting.order_by(Job.id).with_for_update()).all():
        if _gives_verdict(spec := parse_spec(job.spec | {"device": job.device})):
            job.seed, device = _first_seed(session, job.project_id, spec, job.seed, None)
            if isinstance(spec, CertifyWatermark | VerifyOwnership):
                job.device = device


def _first_seed(
    session: Session, project: str, spec: JobSpec, fresh: str, secret: bytes | None
) -> tuple[str, str | None]:
    """The question's stored seed and device. A new one gets a seed from `secret`, or `fresh`."""
    spelt = _as_spelt(session, project, spec)
    fields = _question(session, project, spec, spelt)
    question = _digest(fields)
    # Earlier versions stored a question as it was spelt. Such a seed stays, and is passed on.
    device: str | None = spec.device
    if earlier := session.get(QuestionSeed, (project, _digest(spelt))):
        fresh, device = earlier.seed, earlier.device
    elif secret is not None:
        # Until a file of triggers is read, it is not known which set it holds. A p-value needs
        # only that the noise does not depend on the labels, so all sets may share a suspect's seed.
        about = _digest(fields | {"triggers": None}) if isinstance(spec, VerifyOwnership) else None
        # A project's id is new in each database, and its name is not.
        message = f"{about or question} {session.get_one(Project, project).name}".encode()
        fresh = str(int.from_bytes(hmac.digest(secret, message, "sha256")[:16]))
    asked = {"project_id": project, "question": question}
    # Of transactions that race, one inserts. The others wait for it, and then read its seed.
    new = insert(session, QuestionSeed).values(seed=fresh, device=device, **asked)
    session.execute(new.on_conflict_do_nothing())
    first = earlier or session.scalars(select(QuestionSeed).filter_by(**asked)).one()
    return _for_reading(session, project, spec, first.seed), first.device


def _for_reading(session: Session, project: str, spec: JobSpec, seed: str) -> str:
    """The seed for the model as it was read, from which that of its question does not follow.

    An option can choose among thousands of models, which must not share their draws. An ownership
    test pays for that choice, and a job whose model is not yet read gets its seed again later.
    """
    if isinstance(spec, VerifyOwnership) or "model" not in spec.references():
        return seed
    upload = find_upload(session, project, "model", spec.references()["model"][1])
    info = upload.info or {}
    architecture, activation = info.get("architecture"), info.get("activation")
    # Even where no names are given, since they could be once the seed is out.
    is_table = _has_named_columns(session, project, spec)
    key = info.get("plainest_key", upload.options.get("checkpoint_key")) or None
    chosen = {
        "architecture": architecture,
        "activation": None if activation == "relu" else activation,
        "checkpoint_key": architecture and key,
        "input_shape": None if info.get("fixes_input_shape") else info.get("input_shape"),
        "columns": [upload.options.get("feature_names")] if is_table else None,
    }
    if not any(chosen.values()):
        return seed
    return str(int.from_bytes(hmac.digest(seed.encode(), _digest(chosen).encode(), "sha256")[:16]))


def _has_named_columns(session: Session, project: str, spec: JobSpec) -> bool:
    """Whether a model's `feature_names` can arrange the job's data. They arrange no triggers."""
    return any(
        (find_upload(session, project, referent, row_id).info or {}).get("feature_names")
        for field, (referent, row_id) in spec.references().items()
        if referent == "dataset" and field != "triggers"
    )


def _gives_verdict(spec: JobSpec) -> bool:
    if isinstance(spec, CertifyWatermark) and spec.seed is not None:
        return False  # A replay brings its own seed, and proves nothing.
    if isinstance(spec, CertifyInputs) and spec.method == "smoothing":
        return True  # Even with no requirement, it signs how many inputs are certified.
    return isinstance(spec, VerifyOwnership) or getattr(spec, "require", None) is not None


def _as_spelt(session: Session, project: str, spec: JobSpec) -> Json:
    """The request, with what each id stands for in the place of that id.

    Digests of it are stored, so any change to its form gives old questions a second seed. To make
    two spellings one question, change `_question`.
    """
    asked = _settings(spec)
    for field, (referent, row_id) in spec.references().items():
        if referent == "certificate":
            asked[field] = _cited_noise(session, project, row_id)
        elif referent != "fingerprint":
            asked[field] = _contents(find_upload(session, project, referent, row_id))
    if isinstance(spec, CertifyWatermark | VerifyOwnership) and asked["model"]:
        asked["model"]["options"]["input_range"] = [0, 1]  # It changes no answer of the model.
        if not asked.get("control"):  # Names arrange the control's columns, but no trigger's.
            asked["model"]["options"].pop("feature_names", None)
    if isinstance(spec, CertifyInputs) and spec.method == "smoothing":
        asked["model"]["options"]["input_range"] = [0, 1]  # Noise is not clipped to it.
    return asked


def _question(session: Session, project: str, spec: JobSpec, spelt: Json) -> Json:
    """The request without the spellings that must not buy new draws."""
    asked = dict(spelt)
    for field, value in spelt.items():
        if field != "model" and isinstance(value, dict) and value.get("files"):
            files = _shortened(value["files"], without_zip)
            asked[field] = value | {"files": sorted(files)}
    if model := asked.get("model"):  # `_for_reading` goes by whether the names arrange anything.
        asked["model"] = model | {"options": model["options"] | {"feature_names": None}}
    if isinstance(spec, VerifyOwnership):
        # The p-value pays for every noise setting and every reading of the suspect, and does not
        # need their draws to be independent. So all of them share one seed.
        seal = find_upload(session, project, "dataset", spec.triggers).seal
        return {
            "kind": spec.kind,
            "suspect": asked["model"] and asked["model"]["sha256"],
            "triggers": asked["triggers"] if seal is None else seal["digest"],
        }
    return asked


def _digest(asked: Json) -> str:
    return hashlib.sha256(json.dumps(_canonical(asked), sort_keys=True).encode()).hexdigest()


def _settings(spec: JobSpec) -> Json:
    """The kind and the settings, with one spelling for each that has several."""
    settings = spec.model_dump(mode="json")
    if isinstance(spec, CertifyWatermark):
        settings |= {"samples": spec.most_samples, "stop_early": spec.stops_early}
        if spec.noise_std == "auto":
            settings["noise_std"] = None
    if isinstance(spec, VerifyOwnership):
        del settings["significance"]  # The p-value does not depend on it.
    if isinstance(spec, CertifyInputs) and spec.require and spec.require.radius is None:
        settings["require"]["radius"] = spec.epsilon
    return settings


def _contents(upload: Upload) -> Json:
    """An upload's bytes, and the options under which those can be fitted to known draws."""
    options, sha256 = dict(upload.options), upload.sha256
    named = [[file["name"], file["sha256"]] for file in upload.files]
    if upload.kind == "model":
        read = read_files([name for name, _ in named])
        named = [each for each in named if each[0] in read]
        sha256 = joint_sha256([digest for _, digest in named])
        options = {name: each for name, each in options.items() if name not in _OFTEN_IDLE}
        # Names only tell an ONNX model's several files of external data apart.
        others = [each for each in named if not each[0].lower().endswith(".onnx")]
        named = others if len(others) == len(named) - 1 else named if len(named) > 2 else []
        named = _shortened(named, base_name)
    files = sorted(named) if len(named) > 1 else None
    return {"sha256": sha256, "options": options, "files": files}


def _shortened(files: list[list[str]], shorten: Callable[[str], str]) -> list[list[str]]:
    """Names and digests. A name stays whole where its short form would be another file's too.

    Otherwise those files could trade contents, and another model would get the same seed.
    """
    uses = Counter(shorten(name) for name, _ in files)
    return [[shorten(name) if uses[shorten(name)] == 1 else name, sha] for name, sha in files]


def _cited_noise(session: Session, project: str, certificate_id: str) -> Json:
    """All that an ownership test takes from a certificate."""
    job = session.get_one(Job, find_certificate(session, project, certificate_id).job_id)
    noise = {name: (job.result or {}).get(name) for name in ("noise", "norm", "noise_std")}
    return noise | {"parameters": job.spec.get("parameters")}


def _canonical(value: object) -> object:
    """Without fields that are None, so that a new optional field leaves old digests as they are."""
    if isinstance(value, dict):
        return {name: _canonical(each) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_canonical(each) for each in value]
    # 2.0 is 2, and -0.0 is 0.
    return int(value) if isinstance(value, float) and value.is_integer() else value
