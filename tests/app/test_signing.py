"""The signer signs a worker's draft only if it holds up, and knows what kind it is."""

import pytest

from certmark_app.signers import CommandSigner, Signer
from certmark_app.signing import needs_signature
from certmark_core.certificates.envelope import CheckError, read_unverified
from certmark_core.claims.registry import BY_JOB, certificate_kind, complete
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance
from certmark_store import public_keys
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Certificate


def claiming(**changes):
    return lambda draft: draft | {"claims": draft["claims"] | changes}


def with_other_settings(draft):
    return claiming(settings=draft["claims"]["settings"] | {"alpha": 0.5})(draft)


def test_an_honest_draft_is_signed(installation):
    job = installation.certify()
    assert (job.status, job.certificate_id[:12]) == ("succeeded", "certificate_")
    assert job.result["proves_ownership"] is False  # Its labels were uploaded.


@pytest.mark.parametrize(
    ("forge", "said"),
    [
        (claiming(median_radius=9.0), "It claims median_radius 9,"),
        (claiming(verdict="pass"), "Its verdict does not follow"),
        (claiming(seed="7"), "not the one that the service drew"),
        (claiming(labels="committed"), "not covered by a trusted commitment"),
        (with_other_settings, "Its settings are not the job's"),
        (lambda draft: draft | {"read_as": {}}, "compared with nothing"),
        (lambda draft: draft | {"type": "urn:other"}, "no statement of the type 'urn:other'"),
        (lambda draft: draft | {"type": INPUTS_CERTIFICATE}, "no statement of the type"),
    ],
)
def test_a_forged_draft_fails_its_job(installation, forge, said):
    job = installation.certify(forge=forge)
    assert (job.status, job.error["code"], job.certificate_id) == ("failed", "not_signed", None)
    assert said in job.error["detail"]


def test_an_onnx_model_of_several_files_is_not_signed_without_their_places():
    files = [{"name": name, "sha256": name, "size": 1} for name in ("m.onnx", "w")]
    model = {"id": "m", "name": None, "sha256": "", "files": files, "read_as": {"format": "onnx"}}
    known = Provenance(format=1, job="j", issued_at=0, model=model, datasets={})
    draft = Draft(type=INPUTS_CERTIFICATE, claims={}, read_as={"compared_with": ["ONNX Runtime"]})

    with pytest.raises(CheckError, match="where its model's weights lie"):
        complete(BY_JOB["certify_inputs"], draft, known)


def test_a_commitment_must_be_to_the_set_that_was_made(installation):
    job = installation.run(
        claiming(digest="0" * 64), kind="make_triggers", model=installation.model
    )
    assert "does not open its commitment" in job.error["detail"]


def test_evidence_counts_the_projects_tests_and_is_no_certificate(installation, triggers):
    test = {"kind": "verify_ownership", "model": installation.model, "triggers": triggers}
    first, second = (installation.run(**test) for _ in range(2))
    assert (second.result["tests"] - first.result["tests"], second.result["trigger_sets"]) == (1, 1)
    assert second.certificate_id is None


@pytest.mark.parametrize(
    ("kind", "fields", "is_committed", "is_signed"),
    [
        ("certify_watermark", {}, False, True),
        ("certify_watermark", {"seed": 1}, True, False),
        ("certify_watermark", {"method": "approximate"}, True, False),
        ("verify_ownership", {}, True, True),
        ("verify_ownership", {}, False, False),
        ("attack", {"attack": "prune"}, True, False),
    ],
)
def test_which_jobs_need_a_signature(installation, triggers, kind, fields, is_committed, is_signed):
    ids = {"model": installation.model, "triggers": triggers if is_committed else installation.data}
    with installation.store.database.read() as session:
        spec = parse_spec({"kind": kind, **ids, **fields})
        assert needs_signature(session, installation.owner.project, spec) is is_signed


def test_a_relative_pass_with_no_scale_verifies_only_from_the_first_release(installation):
    """There a scale of 0 meant that the chosen weights were all zero, as these biases are."""
    require = {"accuracy": 0.5, "relative_radius": 10}
    job = installation.certify(parameters=["fc1.bias"], require=require)
    with installation.store.database.read() as session:
        signed = read_unverified(session.get_one(Certificate, job.certificate_id).envelope)
    assert signed.predicate["verdict"] == "fail"

    passed, kind = signed.predicate | {"verdict": "pass"}, certificate_kind(signed)
    with pytest.raises(CheckError, match="verdict does not follow"):
        kind.recheck(passed)
    del passed["model"]["read_as"]["compared_with"]
    assert kind.recheck(passed)


def test_only_a_key_that_the_service_stands_by_gives_seeds(tmp_path):
    """Whoever holds any other key could work the seeds out in advance."""
    ours, theirs = (Store.open(Settings(data=tmp_path / name)) for name in ("ours", "theirs"))
    secrets = []
    for store in (ours, theirs):
        store.database.migrate()
        with store.database.write() as session:
            Signer(store.settings).start(session)
            secrets.append(Signer(store.settings).seed_secret(session))
    assert secrets[0] != secrets[1]

    with ours.database.write() as session:
        assert CommandSigner(ours.settings).seed_secret(session) == secrets[0]
        assert CommandSigner(theirs.settings).seed_secret(session) is None
        public_keys.own(session)[0].revoked_at = 1.0
        assert Signer(ours.settings).seed_secret(session) is None
