"""A command adds no key to a service that has one, and signs no other's job with its own."""

import json
import subprocess
from contextlib import contextmanager

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark import Client, ServiceError
from certmark.serving import private_server
from certmark_core.certificates.envelope import key_id, public_pem, read_public_keys
from certmark_core.schemas.jobs import parse_spec
from certmark_store.settings import Settings
from support import servers
from support.requests import finished, job_body, upload_tiny

pytestmark = pytest.mark.slow

CERTIFY = "certify", "model.safetensors", "data.npz", "--architecture", "mlp", "--noise-std", 0.05
POLICY = """
[model]
architecture = "mlp"

[[check]]
kind = "certify_inputs"
dataset = "{data}"
epsilon = 0.01
require = {{ accuracy = 0.9 }}
"""


def new_key(path):
    """Returns the key's id, and writes its public half beside it."""
    key = Ed25519PrivateKey.generate()
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    path.with_suffix(".pub").write_text(public_pem(key.public_key()))
    return key_id(key.public_key())


@contextmanager
def private(**settings):
    """A client of the server that a command runs for itself."""
    with (
        private_server(Settings(**settings), "passing") as url,
        Client(url, "passing", use_proxies=False) as client,
    ):
        yield client


def key_ids(client):
    return [key_id(key) for key in read_public_keys(client.public_keys())]


def signer(client, job):
    envelope = client.envelope(client.wait(job, timeout=180).certificate)
    return json.loads(envelope)["signatures"][0]["keyid"]


def submit(client, tiny, **options):
    return client.submit(parse_spec(job_body(upload_tiny(client, tiny))), **options).id


def leave_unsigned(server, tiny, **options):
    """A job of the server's, which cannot read its key until the file is put back."""
    server.settings["signing_key"].write_text("something else")
    job = submit(server.client, tiny, **options)
    servers.until(lambda: server.client.job(job).stage == "signing")
    return job


@pytest.fixture
def keyed(tmp_path):
    """The settings of a service with a key of the operator's, and that key's id."""
    path = tmp_path / "given.pem"
    return {"data": tmp_path / "data", "signing_key": path}, new_key(path)


def test_commands_beside_a_server_with_its_own_key_add_none(keyed, tiny, tmp_path):
    (settings, given), data = keyed, tmp_path / "data"
    (tmp_path / "policy.toml").write_text(POLICY.format(data=tiny / "data.npz"))
    with servers.serving(**settings) as server:
        assert servers.command("list", "models", data=data).returncode == 0
        certified = servers.command(*CERTIFY, "--json", cwd=tiny, data=data)
        assert signer(server.client, json.loads(certified.stdout)["id"]) == given

        gate = "gate", "policy.toml", tiny / "model.safetensors"
        for line in (["revocations"], gate):
            refused = servers.command(*line, cwd=tmp_path, data=data)
            assert (refused.returncode, refused.stdout) == (2, "")
            assert refused.stderr.startswith("Error: This needs the service's signature")
            assert "CERTMARK_URL" in refused.stderr
        assert not list(server.client.jobs(kind="certify_inputs"))
        assert servers.command(*gate, cwd=tmp_path, **settings).returncode == 0
        assert servers.command("signing-keys", "rotate", data=data).returncode == 2

        with private(data=data):
            jobs = [submit(server.client, tiny) for _ in range(25)]
            assert {signer(server.client, job) for job in jobs} == {given}
        assert key_ids(server.client) == [given]
    assert not (data / "signing-key.pem").exists()


def test_with_no_key_and_no_server_only_what_needs_a_signature_is_refused(keyed, tiny):
    settings, given = keyed
    with servers.serving(**settings) as server:
        ids = upload_tiny(server.client, tiny)
        committed = server.client.make_triggers(model=ids["model"], scheme="pattern").result.dataset
        unsigned = leave_unsigned(server, tiny)
    # That server was killed, so its lock file is still there.
    with private(data=settings["data"]) as client:
        before = [job.id for job in client.jobs()]
        for body in (
            job_body(ids),
            {"kind": "certify_inputs", "model": ids["model"], "dataset": committed, "epsilon": 1},
            {"kind": "make_triggers", "model": ids["model"]},
            {"kind": "verify_ownership", "model": ids["model"], "triggers": committed},
        ):
            with pytest.raises(ServiceError, match=r"no `certmark serve`.*signing-keys add"):
                client.submit(parse_spec(body))
        assert [job.id for job in client.jobs()] == before
        assert "no `certmark serve`" in client.job(unsigned).waiting

        for body in (
            job_body(ids, seed=1),
            {"kind": "certify_watermark", "method": "approximate", **ids},
            {"kind": "verify_ownership", **ids},
            {"kind": "inspect", "model": ids["model"]},
        ):
            assert client.wait(client.submit(parse_spec(body)).id).status == "succeeded"
        assert key_ids(client) == [given]


def test_a_command_with_one_of_several_keys_signs_only_commands_jobs(keyed, tiny, tmp_path):
    settings, given = keyed
    with private(data=settings["data"]) as client:
        (generated,) = key_ids(client)
    good = settings["signing_key"].read_bytes()
    with servers.serving(**settings) as server:
        theirs = leave_unsigned(server, tiny, idempotency_key="theirs")
        assert "is still running" in server.command("download", theirs).stderr
        with private(data=settings["data"], signing_key=settings["signing_key"]) as keyless:
            abandoned = submit(keyless, tiny)
            servers.until(lambda: keyless.job(abandoned).stage == "signing")

    with private(data=settings["data"]) as client:
        client.job(abandoned)  # To look at a job is not to take it over.
        # Jobs are signed oldest first, so once the newest is, the two others were passed over.
        assert "start `certmark serve`" in client.job(theirs).waiting
        assert signer(client, submit(client, tiny)) == generated
        assert {job.id for job in client.jobs(status="running")} == {theirs, abandoned}
    saved = servers.command("download", abandoned, "--out", str(tmp_path), data=settings["data"])
    assert saved.returncode == 0
    with private(data=settings["data"]) as client:
        assert signer(client, abandoned) == generated
        with pytest.raises(ServiceError, match="No command submitted it"):
            submit(client, tiny, idempotency_key="theirs")

    settings["signing_key"].write_bytes(good)
    with servers.serving(**settings) as server:
        assert signer(server.client, theirs) == given
        # Taking back the folder's key puts no other in its place, as the server would not use it.
        rotated = servers.command("signing-keys", "rotate", data=settings["data"])
        assert "CERTMARK_SIGNING_KEY" in rotated.stderr
        revoked = servers.command("signing-keys", "revoke", generated, data=settings["data"])
        assert revoked.returncode == 0
        assert key_ids(server.client) == [given]


def test_revoking_a_stray_key_beside_a_stopped_server_makes_no_other(keyed):
    settings, given = keyed
    with private(data=settings["data"]) as client:
        (stray,) = key_ids(client)
    with servers.serving(**settings):
        pass

    assert servers.command("signing-keys", "revoke", stray, data=settings["data"]).returncode == 0

    with servers.serving(**settings) as server:
        assert key_ids(server.client) == [given]


def test_a_command_with_the_only_key_signs_what_a_server_left(keyed, tiny):
    settings, given = keyed
    good = settings["signing_key"].read_bytes()
    with servers.serving(**settings) as server:
        job = leave_unsigned(server, tiny)
    settings["signing_key"].write_bytes(good)
    with private(**settings) as client:
        assert signer(client, job) == given


def test_a_command_with_the_only_key_leaves_a_live_servers_jobs_alone(keyed, tiny, tmp_path):
    settings, given = keyed
    (old := tmp_path / "old.pem").write_bytes(settings["signing_key"].read_bytes())
    with servers.serving(**settings) as server:
        theirs = leave_unsigned(server, tiny)
        with private(data=settings["data"], signing_key=old) as client:
            # Jobs are signed oldest first.
            assert signer(client, submit(client, tiny)) == given
        replacement = new_key(settings["signing_key"])
        assert signer(server.client, theirs) == replacement


def test_a_second_server_makes_no_key_beside_one_that_was_given_its_own(keyed):
    settings, given = keyed
    with servers.serving(**settings) as server:
        line = [*servers.CERTMARK, "serve", "--port", "0"]
        second = subprocess.run(
            line, env=servers.environment(data=settings["data"]), capture_output=True, timeout=120
        )

        assert (second.returncode, b"CERTMARK_SIGNING_KEY" in second.stderr) == (2, True)
        assert key_ids(server.client) == [given]


def test_nor_does_a_server_that_is_restarted_without_the_variable(keyed):
    settings, given = keyed
    with servers.serving(**settings):
        pass
    line, bare = [*servers.CERTMARK, "serve", "--port", "0"], {"data": settings["data"]}
    again = subprocess.run(line, env=servers.environment(**bare), capture_output=True, timeout=120)
    assert (again.returncode, b"signing-keys add" in again.stderr) == (2, True)
    with private(**bare) as client:
        assert key_ids(client) == [given]

    assert servers.command("signing-keys", "add", **bare).returncode == 0
    with servers.serving(**bare) as server:
        assert len(key_ids(server.client)) == 2


def test_a_server_with_a_given_key_does_not_start_beside_one_that_made_its_own(keyed):
    settings, given = keyed
    with servers.serving(data=settings["data"]) as server:
        line = [*servers.CERTMARK, "serve", "--port", "0"]
        second = subprocess.run(
            line, env=servers.environment(**settings), capture_output=True, timeout=120
        )

        assert (second.returncode, b"without CERTMARK_SIGNING_KEY" in second.stderr) == (2, True)
        assert given not in key_ids(server.client)


def test_revoking_a_stray_key_in_a_cluster_makes_no_other(keyed, new_postgres_database):
    settings, given = keyed
    with servers.redis() as broker:
        shared = {"database_url": new_postgres_database(), "broker_url": broker}
        with private(data=settings["data"], **shared) as client:
            (stray,) = key_ids(client)
        with servers.serving(**settings, **shared) as server:
            line = "signing-keys", "revoke", stray
            assert servers.command(*line, data=settings["data"], **shared).returncode == 0
            assert key_ids(server.client) == [given]


def test_a_changed_key_signs_once_it_is_added_and_until_it_is_revoked(keyed, tiny, tmp_path):
    settings, first = keyed
    with private(**settings) as client:
        assert signer(client, submit(client, tiny)) == first
        second = new_key(settings["signing_key"])
        # To trust a key's labels is not to sign with it.
        assert not servers.command("trust", "add", tmp_path / "given.pub", **settings).returncode
        refused = servers.command(*CERTIFY, cwd=tiny, **settings)
        assert refused.returncode == 2
        assert "not one of the service's signing keys" in refused.stderr
        assert "`certmark signing-keys add`" in refused.stderr
        assert key_ids(client) == [first]

        assert second in servers.command("signing-keys", "add", **settings).stdout
        assert signer(client, submit(client, tiny)) == second

    for key in (first, second):
        assert servers.command("signing-keys", "revoke", key, **settings).returncode == 0
    assert "was revoked" in servers.command("signing-keys", "add", **settings).stderr
    assert "was revoked" in servers.command("revocations", **settings).stderr
    # A service whose keys are all revoked is still not a new one.
    listed = servers.command("public-key", data=settings["data"])
    assert (listed.returncode, listed.stdout) == (0, "")


def test_a_lost_or_foreign_key_in_the_folder_is_replaced_only_on_request(tmp_path):
    first = servers.command("public-key", data=tmp_path).stdout
    new_key(tmp_path / "signing-key.pem")
    assert "not one of" in servers.command("signing-keys", "rotate", data=tmp_path).stderr
    (tmp_path / "signing-key.pem").unlink()
    assert servers.command("public-key", data=tmp_path).stdout == first

    assert servers.command("signing-keys", "add", data=tmp_path).returncode == 0
    assert servers.command("revocations", data=tmp_path).returncode == 0
    assert servers.command("signing-keys", "list", data=tmp_path).stdout.count("valid") == 2


def test_in_a_cluster_a_command_leaves_the_signing_to_the_api(cluster, tiny, tmp_path):
    shared = {name: cluster.settings[name] for name in ("database_url", "broker_url", "blob_url")}
    keys = key_ids(cluster.client)
    apis = signer(
        cluster.client, finished(cluster, job_body(upload_tiny(cluster.client, tiny)))["id"]
    )
    with private(data=tmp_path, **shared) as client:
        assert signer(client, submit(client, tiny)) == apis
    with private(data=cluster.settings["data"], **shared) as client:
        assert json.loads(client.revocations())["signatures"][0]["keyid"] == apis
    assert key_ids(cluster.client) == keys
    assert not list(tmp_path.iterdir())
