"""Suspects behind MLflow's own server, behind the Open Inference Protocol, and behind faults."""

import json
import subprocess
import sys
import sysconfig
import threading
import time
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import onnx
import onnxruntime
import pytest
from pydantic import ValidationError

from certmark import (
    CheckError,
    JobFailedError,
    ServiceError,
    check_claim,
    check_scores,
    check_trace,
)
from certmark_store.settings import Settings
from support import digits, hub_folders, servers
from support.requests import problem

pytestmark = pytest.mark.slow

TOKEN = "only-for-the-endpoint"


class Suspects(BaseHTTPRequestHandler):
    """Each path answers as the function in `routes` does, from the request's JSON."""

    routes, seen = {}, []

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.seen.append((self.path, self.headers.get("authorization")))
        with suppress(ConnectionError):
            self.routes[self.path](self, body and json.loads(body))

    do_GET = do_POST

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def listening():
    with ThreadingHTTPServer(("127.0.0.1", 0), Suspects) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """`copy` has triggers and a fingerprint. The service has a token for the host `keyed`."""
    folder, ports = tmp_path_factory.mktemp("endpoints"), [servers.free_port() for _ in "abc"]
    with ExitStack() as stack:
        plain, keyed = (stack.enter_context(listening()) for _ in "ab")
        settings = {
            "endpoint_hosts": ",".join([plain, keyed, *(f"127.0.0.1:{port}" for port in ports)]),
            "endpoint_headers": json.dumps({f"http://{keyed}": {"Authorization": TOKEN}}),
            "endpoint_seconds": 3,
            "log_level": "debug",
        }
        log = stack.enter_context((folder / "log").open("w"))
        server = stack.enter_context(servers.serving(data=folder / "data", log=log, **settings))
        owner = digits.owner_of_digits(client := server.client, folder)
        triggers = client.make_triggers(model=owner.model).result.dataset
        marked = client.embed(
            model=owner.model, triggers=triggers, recipe="plain", epochs=15, **owner.data
        ).result.model
        asked = {"model": marked, "probes": owner.data["dataset"], "strength": 0.2}
        copy, _ = (client.fingerprint(recipient=name, **asked).result for name in ("Acme", "Zeta"))
        yield SimpleNamespace(**locals())


def evidence_of(case, job):
    return case.client.download_output(job.id, "evidence.zip", case.folder / f"{job.id}.zip")


@contextmanager
def mlflow_serving(path, port):
    import mlflow.onnx

    saved = path.with_suffix("")
    mlflow.onnx.save_model(onnx.load(path), saved, pip_requirements=[], save_as_external_data=False)
    line = [sys.executable, "-m", "mlflow", "models", "serve", "-m", saved, "--port", port]
    env = servers.environment()
    env["PATH"] = f"{sysconfig.get_path('scripts')}:{env['PATH']}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": path.parent}
    with servers.running([*line, "--env-manager", "local"], env=env, **quiet) as process:

        def answers():
            assert process.poll() is None, "MLflow's server has stopped"
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/ping").is_success

        servers.until(answers)
        yield f"http://127.0.0.1:{port}/invocations"


@pytest.mark.parametrize("decision", ["detected", "not_detected"])
def test_mlflows_server_is_tested_by_triggers_and_by_fingerprint(case, decision):
    client, is_thief = case.client, decision == "detected"
    model = case.copy.model if is_thief else case.owner.innocent
    with mlflow_serving(digits.as_onnx(case.owner, model), case.ports[is_thief]) as url:
        owned = client.verify_ownership(endpoint=url, triggers=case.triggers)
        traced = client.trace(endpoint=url, original=case.marked)
    by_file = client.verify_ownership(model=model, triggers=case.triggers).result
    assert (owned.result.matches, owned.result.p_value) == (by_file.matches, by_file.p_value)
    assert owned.result.decision == traced.result.decision == decision

    evidence, commitment = check_claim(evidence_of(case, owned), client.public_keys())
    assert (evidence.answers_from, evidence.queried.url) == ("endpoint", url)
    assert commitment.issued_at < evidence.queried.first_at < evidence.issued_at
    named = check_trace(evidence_of(case, traced), client.public_keys()).named
    assert [each.recipient for each in named] == ["Acme"] * is_thief
    (case.folder / "key.pem").write_bytes(client.public_keys())
    for job in (owned, traced):
        line = "check-claim", f"{job.id}.zip", "--public-key", "key.pem"
        done = case.server.command(*line, cwd=case.folder)
        assert (done.returncode, url in done.stdout) == (int(not is_thief), True), done.stderr
        assert "CLAIMANT'S WORD" not in done.stdout


def open_inference(host, name, path, batch=-1, row=(1, 8, 8)):
    session = onnxruntime.InferenceSession(path)
    described = {"name": "pixels", "datatype": "FP32", "shape": [batch, *row]}

    def infer(handler, body):
        [given] = body["inputs"]
        if given["name"] != "pixels" or batch not in (-1, given["shape"][0]):
            return handler.reply({"error": "unexpected input"}, 400)
        x = np.array(given["data"], np.float32).reshape(-1, 1, 8, 8)
        [y] = session.run(None, {"input": x})
        handler.reply({"outputs": [{"name": "y", "shape": y.shape, "data": y.ravel().tolist()}]})

    Suspects.routes[f"/v2/models/{name}"] = lambda handler, _: handler.reply(
        {"inputs": [described]}
    )
    Suspects.routes[f"/v2/models/{name}/infer"] = infer
    return f"http://{host}/v2/models/{name}/infer"


def test_a_server_that_takes_one_input_at_a_time_gets_its_token_and_no_record_does(case):
    url = open_inference(case.keyed, "one", digits.as_onnx(case.owner, case.copy.model), batch=1)
    job = case.client.verify_ownership(endpoint=url, triggers=case.triggers)
    assert (job.result.decision, job.result.queried.requests) == ("detected", 64)
    assert {token for path, token in Suspects.seen if "/one" in path} == {TOKEN}

    Suspects.routes["/echo/invocations"] = lambda h, _: h.reply(str(h.headers).encode(), 400)
    with pytest.raises(JobFailedError, match="status 400") as failure:
        case.client.verify_ownership(
            endpoint=f"http://{case.keyed}/echo/invocations", triggers=case.triggers
        )
    with zipfile.ZipFile(evidence_of(case, job)) as archive:
        records = [archive.read(name) for name in archive.namelist()]
    for path in case.folder.rglob("*"):
        with suppress(OSError):
            records.append(path.read_bytes())
    assert not any(TOKEN.encode() in each for each in (*records, str(failure.value).encode()))


def test_of_a_servers_declared_shape_and_the_committed_one_only_the_first_is_free(case):
    url = open_inference(case.plain, "flat", digits.as_onnx(case.owner, case.copy.model), row=[64])

    def price(**shape):
        job = case.client.verify_ownership(endpoint=url, triggers=case.triggers, **shape)
        return 10**job.result.log10_reading_price

    assert (price(), price(input_shape=(1, 8, 8))) == (1, pytest.approx(64))


def test_a_server_that_normalises_for_itself_is_found_out_or_paid_for(case):
    client, path = case.client, digits.as_onnx(case.owner, case.copy.model, normalises_itself=True)
    url = open_inference(case.plain, "raw", path)
    traced = client.trace(endpoint=url, original=case.marked).result
    assert (traced.decision, traced.queried.sent_as["mean"]) == ("detected", None)
    line = "--endpoint", url, "--triggers", case.triggers, "--mean", "0", "--std", "1", "--json"
    done = case.server.command("verify-ownership", *line)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["result"]["log10_reading_price"] == pytest.approx(np.log10(64))
    assert {token for path, token in Suspects.seen if "/raw" in path} == {None}


def test_no_other_fingerprints_normalisation_shapes_what_an_endpoint_is_sent(case):
    client, owner = case.client, case.owner
    view = client.model(owner.model)
    path = client.download(view, case.folder / "twice.safetensors")
    # Whoever knows the second key could have tuned the first one's `std` to it.
    tuned = client.upload_model(path, view.options.model_copy(update={"std": (0.21,)})).id
    asked = {"probes": owner.data["dataset"], "strength": 0.2}
    client.fingerprint(model=tuned, recipient="Nobody", **asked)
    copy = client.fingerprint(model=owner.model, recipient="Acme", **asked).result
    url = open_inference(case.plain, "twice", digits.as_onnx(owner, copy.model))

    traced = client.trace(endpoint=url, original=tuned).result

    by_file = client.trace(model=copy.model, original=tuned).result
    assert traced.matches[0].recipient == "Acme"
    assert traced.matches[0].score == pytest.approx(by_file.matches[0].scores["answers"], rel=0.01)
    sent = traced.queried.sent_as
    assert [each["std"][0] for each in (sent, *sent["then"])] == pytest.approx([0.21, 0.2])


def test_a_served_model_shows_the_mark_in_its_scores_and_its_transcript_cannot_change(case):
    client = case.client
    made = client.mark_scores(model=case.owner.model, probes=case.owner.data["dataset"]).result
    url = open_inference(
        case.plain, "waved", client.download(client.model(made.model), case.folder / "waved.onnx")
    )
    path = evidence_of(case, client.verify_scores(endpoint=url, mark=made.mark))
    assert check_scores(path, client.public_keys())[0].p_value == 1e-5
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(case.folder / "new.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + b" " * (name == "transcript.json"))
    with pytest.raises(CheckError, match="transcript is not the one"):
        check_scores(case.folder / "new.zip", client.public_keys())


def drip(handler, _):
    handler.reply()
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.1)


FAULTS = {
    "hangs": (lambda *_: time.sleep(6), "endpoint_timeout"),
    "drips": (drip, "endpoint_timeout"),
    "redirects": (lambda h, _: h.reply(status=307, location="/elsewhere"), "endpoint_redirected"),
    "throttles": (lambda h, _: h.reply(status=429, retry_after="3600"), "endpoint_throttled"),
    "denies": (lambda h, _: h.reply(status=401), "endpoint_denied"),
    "crashes": (lambda h, _: h.reply(b"no", 500), "endpoint_refused"),
    "closes": (lambda *_: None, "endpoint_unreachable"),
    "floods": (lambda h, _: h.reply(b" " * (17 << 20)), "endpoint_nonsense"),
    "babbles": (lambda h, _: h.reply(b"<html>Welcome</html>"), "endpoint_nonsense"),
    "miscounts": (lambda h, _: h.reply({"predictions": [1, 2, 3]}), "endpoint_nonsense"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_query_is_an_error_and_nothing_is_signed(case, fault):
    Suspects.routes[path := f"/{fault}/invocations"], code = FAULTS[fault]
    with pytest.raises(JobFailedError) as failure:
        case.client.verify_ownership(endpoint=f"http://{case.plain}{path}", triggers=case.triggers)
    assert failure.value.code == code
    assert not next(case.client.jobs()).outputs
    assert "/elsewhere" not in dict(Suspects.seen)


def test_a_throttled_request_waits_as_long_as_it_is_told(case):
    times = []

    def labels(handler, body):
        times.append(time.monotonic())
        if len(times) == 1:
            return handler.reply(status=429, retry_after="2")
        handler.reply({"predictions": [0] * len(body["inputs"])})

    Suspects.routes["/labels/invocations"], url = labels, f"http://{case.plain}/labels/invocations"
    found = case.client.verify_ownership(endpoint=url, triggers=case.triggers).result
    assert (found.decision, len(times)) == ("not_detected", 3)
    assert times[1] - times[0] >= 2
    with pytest.raises(JobFailedError, match="needs a score for each class"):
        case.client.trace(endpoint=url, original=case.marked)


def test_a_closed_port_and_a_copy_without_probes_are_named(case):
    url = f"http://127.0.0.1:{case.ports[2]}/invocations"
    with pytest.raises(JobFailedError, match="gave no reply"):
        case.client.verify_ownership(endpoint=url, triggers=case.triggers)
    case.client.fingerprint(model=case.owner.innocent, recipient="Acme")
    with pytest.raises(JobFailedError, match="made without `probes`"):
        case.client.trace(endpoint=url, original=case.owner.innocent)


def test_no_host_is_allowed_by_default(case, embedded):
    url = f"http://{case.plain}/unasked/invocations"
    with pytest.raises(ServiceError, match="CERTMARK_ENDPOINT_HOSTS"):
        embedded.client.verify_ownership(endpoint=url, triggers=case.triggers)
    assert "/unasked/invocations" not in dict(Suspects.seen)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hidden@{}/invocations",
        "http://{}/invocations?key=hidden",
        "http://{}/hidden",
        "http://{}/hidden/../invocations",
        "http://{}/hidden/%2E%2e/invocations",
    ],
)
def test_a_url_with_credentials_or_of_no_protocol_is_refused_and_not_repeated(case, url):
    body = {
        "kind": "verify_ownership",
        "triggers": case.triggers,
        "endpoint": url.format(case.plain),
    }
    assert "hidden" not in problem(case.server.http.post("/v1/jobs", json=body), 422)


@pytest.mark.parametrize("value", ["hidden", '{"host": {"A": "hidden"}}', '{"http://a": "hidden"}'])
def test_headers_in_another_form_are_refused_and_not_repeated(value):
    with pytest.raises(ValidationError, match="give JSON") as refusal:
        Settings(endpoint_headers=value)
    assert "hidden" not in str(refusal.value)


def test_triggers_are_sent_with_the_normalisation_of_their_models_folder(case):
    folder, sent = case.folder / "folder", []
    hub_folders.image_folder(folder)
    processor = json.loads((folder / "preprocessor_config.json").read_text())

    def record(handler, body):
        sent.extend(body["inputs"])
        handler.reply({"predictions": [0] * len(body["inputs"])})

    Suspects.routes["/folder/invocations"], client = record, case.client
    triggers = client.make_triggers(model=client.upload_model(folder).id).result.dataset
    job = client.verify_ownership(
        endpoint=f"http://{case.plain}/folder/invocations", triggers=triggers
    )
    black = -np.divide(processor["image_mean"], processor["image_std"])
    assert np.min(sent, axis=(0, 2, 3)) == pytest.approx(black, rel=1e-5)
    assert check_claim(evidence_of(case, job), client.public_keys())[0].log10_reading_price == 0
