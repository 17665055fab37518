"""`certmark gate` and `certmark check --policy`, on files."""

import base64
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from markdown_it import MarkdownIt
from onnx.external_data_helper import set_external_data

from certmark import (
    CertmarkError,
    CheckError,
    Client,
    InputError,
    ModelOptions,
    Policy,
    Requirement,
    UploadRejectedError,
    check_certificate,
)
from certmark.cli import decisions
from certmark_core.schemas.datasets import DatasetOptions
from support import servers
from support.gating import WATERMARK_CHECK, onnx_model

pytestmark = pytest.mark.slow

MODEL = '[model]\narchitecture = "mlp"\n'
INPUTS_CHECK = """
[[check]]
name = "inputs"
kind = "certify_inputs"
dataset = "ordinary.npz"
epsilon = 0.01
require = { accuracy = 0.9 }
"""
POLICY = MODEL + WATERMARK_CHECK + INPUTS_CHECK
REPORTS = ["--junit", "junit.xml", "--markdown", "summary.md"]


@pytest.fixture
def here(owner, tmp_path):
    shutil.copytree(owner, tmp_path, dirs_exist_ok=True)
    (tmp_path / "policy.toml").write_text(POLICY)
    return tmp_path


@pytest.fixture
def policy_of(here):
    def policy_of(text):
        (here / "policy.toml").write_text(text)
        return Policy.load(here / "policy.toml")

    return policy_of


@pytest.fixture
def passing(embedded, here, policy_of):
    """The envelopes with which the marked model meets POLICY."""
    decision = policy_of(POLICY).gate(here / "marked.safetensors", embedded.client)
    assert decision.passed
    return [outcome.envelope for outcome in decision.outcomes]


def junit_counts(folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    return tuple(int(suite.get(count)) for count in ("tests", "failures", "errors"))


@pytest.mark.parametrize(("model", "status"), [("marked", 0), ("unmarked", 1)])
def test_the_gate_and_the_offline_check_give_the_same_answer(
    embedded, as_pipeline, here, model, status
):
    file = f"{model}.safetensors"
    gated = servers.command("gate", "policy.toml", file, *REPORTS, cwd=here, **as_pipeline)
    assert gated.returncode == status, gated.stderr
    assert junit_counts(here) == (2, status, 0)
    assert f"## certmark: {['pass', 'FAIL'][status]} for" in (here / "summary.md").read_text()

    (here / "key.pem").write_bytes(embedded.client.public_keys())
    saved = ["certificates/check-1.json", "certificates/check-2.json"]
    for number, kind in ((1, "Watermark certificate"), (2, "Input certificate")):
        page = (here / "certificates" / f"check-{number}.report.html").read_text("utf-8")
        assert kind in page
        assert f"<title>{'Fail' if status and number == 1 else 'Pass'}: " in page
    flags = ["--public-key", "key.pem", "--model", file, "--policy", "policy.toml"]
    checked = servers.command("check", *saved, *flags, cwd=here)
    assert checked.returncode == status, checked.stderr
    assert checked.stdout.split("Check ")[0] == gated.stdout.split("Check ")[0]


@pytest.mark.parametrize(
    ("settings", "row"),
    [
        (
            'method = "interval"\nnorm = "inf"\nrequire = { accuracy = 1, radius = 1e-4 }',
            "| 100% at radius 0.0001 in l∞ | 100.0% | pass |",
        ),
        (
            'method = "interval"\nnorm = "inf"\nrequire = { accuracy = 0.5, radius = 9 }',
            "| 50% at radius 9 in l∞ | 0.0% | FAIL |",
        ),
        (
            "require = { accuracy = 0.9, relative_radius = 1e-5 }",
            "| 90% at relative radius 1e-05 in l2 | ",
        ),
    ],
    ids=["interval", "unreachable", "automatic-noise"],
)
def test_the_table_sets_what_was_proved_beside_what_was_required(
    embedded, here, policy_of, settings, row
):
    check = WATERMARK_CHECK.split("noise_std")[0] + settings
    decision = policy_of(MODEL + check).gate(here / "marked.safetensors", embedded.client)
    assert decision.passed == ("FAIL" not in row)
    assert row in decisions.markdown("model", decision)


def test_a_second_run_draws_no_new_noise(embedded, here, policy_of):
    policy = policy_of(MODEL + WATERMARK_CHECK)
    first, second = (policy.gate(here / "unmarked.safetensors", embedded.client) for _ in "12")
    assert first.outcomes[0].certificate == second.outcomes[0].certificate


def test_a_revoked_certificate_never_passes(embedded, here, policy_of):
    client, model = embedded.client, here / "marked.safetensors"
    policy = policy_of(MODEL + WATERMARK_CHECK.replace("0.005", "0.004"))
    (revoked,) = policy.gate(model, client).outcomes
    client.revoke(revoked.certificate, "a mistake")

    (here / "revoked.json").write_bytes(revoked.envelope)
    (here / "key.pem").write_bytes(client.public_keys())
    (here / "list.json").write_bytes(client.revocations())
    line = ["check", "revoked.json", "--public-key", "key.pem", "--policy", "policy.toml"]
    assert "Revocations: NOT checked" in servers.command(*line, cwd=here).stdout
    checked = servers.command(*line, "--revocations", "list.json", cwd=here)
    assert checked.returncode == 1
    assert "revoked by the service" in checked.stdout

    (fresh,) = policy.gate(model, client).outcomes
    assert fresh.certificate != revoked.certificate

    def revoke_at_the_last_moment(job):
        client.revoke(job.certificate, "another mistake")

    with Client(embedded.url, embedded.key) as racing:
        racing.on_progress = revoke_at_the_last_moment
        with pytest.raises(CertmarkError, match="revoked"):
            policy.gate(model, racing)


def test_a_list_that_an_outage_left_empty_is_no_verdict(embedded, here, passing, policy_of):
    given = passing, embedded.client.public_keys(), here / "marked.safetensors"
    with pytest.raises(InputError, match="list of revocations cannot be used"):
        policy_of(POLICY).check(*given, revocations=b"")


def test_a_pipe_that_is_not_utf_8_still_gets_the_verdict(embedded, here, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = embedded.command("gate", "policy.toml", "marked.safetensors", cwd=here)
    assert done.returncode == 0, done.stderr
    assert "Verdict: pass" in done.stdout


def split_onnx(here, first, second):
    """The marked model, with fc1's weights at one location and fc2's at the other."""
    model = onnx_model(here / "marked.safetensors")
    for tensor in model.graph.initializer:
        set_external_data(tensor, first if tensor.name.startswith("fc1") else second)
    onnx.save(model, here / "model.onnx")
    return here / "model.onnx"


def test_onnx_weights_count_only_under_their_certified_names(embedded, here, policy_of):
    client, policy, graph = embedded.client, policy_of(INPUTS_CHECK), split_onnx(here, "a", "b")
    files = [("file", (f"old/{n}", (here / n).read_bytes())) for n in ("model.onnx", "a", "b")]
    model = embedded.http.post("/v1/models", files=files).json()["id"]
    job = client.submit(policy.requests(client)[0].model_copy(update={"model": model}))
    given = [client.envelope(client.wait(job.id).certificate)], client.public_keys()

    graph = graph.rename(here / "renamed.onnx")
    assert policy.check(*given, graph)
    for old, new in ("ac", "ba", "cb"):
        (here / old).rename(here / new)
    assert "other names" in policy.check(*given, graph).refused[0]
    with pytest.raises(CheckError, match="other names"):
        check_certificate(given[0][0], given[1], graph)


def test_files_with_swapped_contents_are_another_upload(embedded, here):
    graph = split_onnx(here, "a", "b")
    first = embedded.client.upload_model(graph)
    assert embedded.client.upload_model(graph).id == first.id
    for old, new in ("ac", "ba", "cb"):
        (here / old).rename(here / new)
    with pytest.raises(UploadRejectedError, match="too short"):
        embedded.client.upload_model(graph)


def test_one_file_does_not_stand_for_two_that_a_runtime_would_read(embedded, here, policy_of):
    model = onnx.load(split_onnx(here, "w", "w"), load_external_data=False)
    (location,) = (e for e in model.graph.initializer[-1].external_data if e.key == "location")
    location.value = "other/w"
    (here / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UploadRejectedError, match="one file for the two"):
        policy_of(INPUTS_CHECK).gate(here / "model.onnx", embedded.client)
    # Files that are named one by one pass the client, and the service must refuse them itself.
    with pytest.raises(UploadRejectedError, match="one file for the two"):
        embedded.client.upload_model([here / "model.onnx", here / "w"])


def test_weights_count_only_where_the_runtime_finds_them(embedded, here, policy_of, monkeypatch):
    """The graph names `sub/w`. The right weights lie beside it, and their negatives there."""
    (here / "sub").mkdir()
    policy, graph = policy_of(INPUTS_CHECK), split_onnx(here, "sub/w", "b")
    named, data = [graph, here / "w", here / "b"], np.load(here / "ordinary.npz")

    def accuracy():
        session = onnxruntime.InferenceSession(graph)
        (source,) = session.get_inputs()
        x = data["x"].astype("f").reshape(-1, 1, *source.shape[1:])
        return np.mean(
            [session.run(None, {source.name: row})[0].argmax() for row in x] == data["y"]
        )

    shutil.copy(here / "sub/w", here / "w")
    assert accuracy() > 0.9
    decision = policy.gate([graph, here / "sub/w", here / "b"], embedded.client)
    given = [decision.outcomes[0].envelope], embedded.client.public_keys()
    assert decision.passed
    assert policy.check(*given, named)

    (-np.fromfile(here / "w", "f")).tofile(here / "sub/w")
    assert accuracy() < 0.5
    # However the client's own look into the graph is misled, the certificate names the place.
    monkeypatch.setattr("certmark.local_files.protobuf_fields", lambda *_: [])
    assert "sub/w" in policy.check(*given, named).refused[0]
    with pytest.raises(CertmarkError, match="sub/w"):
        policy.gate(named, embedded.client)
    (here / "sub/w").unlink()
    with pytest.raises(CheckError, match="sub/w"):
        check_certificate(given[0][0], given[1], named)


def test_what_a_revoked_key_signed_is_certified_afresh(here, policy_of):
    policy, model = policy_of(MODEL + INPUTS_CHECK), here / "marked.safetensors"
    with servers.serving(data=here / "data") as server:
        (old,) = policy.gate(model, server.client).outcomes
        key = json.loads(old.envelope)["signatures"][0]["keyid"]
        for action in (["rotate"], ["revoke", key]):
            assert servers.command("signing-keys", *action, data=here / "data").returncode == 0
        (new,) = policy.gate(model, server.client).outcomes
    assert new.passed
    assert json.loads(new.envelope)["signatures"][0]["keyid"] != key


def test_a_stray_file_does_not_stand_in_for_the_upload_of_its_name(embedded, here, policy_of):
    model = here / "unmarked.safetensors"
    for name in ("owner-triggers", "only-here"):
        shutil.copy(here / "ordinary.npz", here / name)

    with pytest.raises(InputError, match="both beside the policy and the name of another upload"):
        policy_of(f"allow_uploaded_labels = true\n{POLICY}").gate(model, embedded.client)

    policy = policy_of(MODEL + INPUTS_CHECK.replace("ordinary.npz", "only-here"))
    envelopes = [outcome.envelope for outcome in policy.gate(model, embedded.client).outcomes]
    (outcome,) = policy.check(envelopes, embedded.client.public_keys(), model).outcomes
    assert any("taken for the files 'only-here'" in note for note in outcome.notes)


def test_nor_do_that_uploads_own_files_without_its_options(embedded, here, policy_of):
    (here / "holdout").mkdir()
    (here / "holdout" / "rows.csv").write_text("x,label,audited\n0.1,0,1\n0.2,1,0\n")
    options = DatasetOptions(label_column="audited")
    embedded.client.upload_dataset(here / "holdout", options, name="holdout")
    policy = policy_of(MODEL + INPUTS_CHECK.replace("ordinary.npz", "holdout"))

    with pytest.raises(InputError, match="both beside the policy and the name of another upload"):
        policy.gate(here / "unmarked.safetensors", embedded.client)


def test_ordinary_images_do_not_pass_as_triggers(embedded, here, policy_of):
    client, model = embedded.client, here / "unmarked.safetensors"
    strict = MODEL + WATERMARK_CHECK.replace("owner-triggers", "ordinary.npz")
    allowed = policy_of(f"allow_uploaded_labels = true\n{strict}").gate(model, client)
    assert allowed.passed

    offline = policy_of(strict).check([allowed.outcomes[0].envelope], client.public_keys(), model)
    assert not offline.passed
    assert "did not draw its triggers' labels" in offline.outcomes[0].notes[0]
    online = embedded.command("gate", "policy.toml", model, cwd=here)
    assert online.returncode == 2
    assert "did not draw the labels" in online.stderr


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("ownership_radius = 0.005", "ownership_radius = 0.006", "`require`"),
        ("noise_std = 0.01", "noise_std = 0.01\nnorm = 1", "`norm`"),
        ("noise_std = 0.01", "noise_std = 0.01\nalpha = 1e-9", "`alpha`"),
        ("noise_std = 0.01", 'noise_std = 0.01\ncontrol = "ordinary.npz"', "`control`"),
        ("owner-triggers", "other-triggers", "not 'other-triggers'"),
        ("ordinary.npz", "secret.npz", "SHA-256"),
        ("epsilon = 0.01", "epsilon = 0.02", "`epsilon`"),
        ('"mlp"', '"mlp"\nactivation = "tanh"', "`activation`"),
        ('"mlp"', '"mlp"\nmean = [0.5]', "`mean`"),
        ('"mlp"', '"mlp"\ninput_range = "none"', "`input_range`"),
    ],
)
def test_a_pass_of_another_question_does_not_count(
    embedded, here, passing, policy_of, old, new, said
):
    policy = policy_of(POLICY.replace(old, new))
    decision = policy.check(passing, embedded.client.public_keys(), here / "marked.safetensors")
    assert not decision
    assert any(said in note for each in decision.outcomes for note in each.notes)


@pytest.mark.parametrize(
    "easier", [{"parameters": ["fc2.bias"]}, {"significance": 0.5}, {"require": None}]
)
def test_a_job_made_easier_by_hand_does_not_count(embedded, here, policy_of, easier):
    client, file = embedded.client, here / "marked.safetensors"
    fields = {
        "model": client.upload_model(file, ModelOptions(architecture="mlp")).id,
        "triggers": next(client.datasets(name="owner-triggers")).id,
        "noise_std": 0.01,
        "require": Requirement(ownership_radius=0.005),
    }

    def counts(fields):
        envelope = client.envelope(client.certify_watermark(**fields).certificate)
        return policy_of(MODEL + WATERMARK_CHECK).check([envelope], client.public_keys(), file)

    assert counts(fields)
    assert not counts(fields | easier)


def test_every_check_needs_a_genuine_certificate_of_this_model(embedded, here, passing, policy_of):
    policy, keys = policy_of(POLICY), embedded.client.public_keys()
    marked, unmarked = here / "marked.safetensors", here / "unmarked.safetensors"
    failing = [each.envelope for each in policy.gate(unmarked, embedded.client).outcomes]
    forged = json.loads(failing[0])
    payload = base64.b64decode(forged["payload"]).replace(b'"fail"', b'"pass"')
    forged = json.dumps(forged | {"payload": base64.b64encode(payload).decode()}).encode()

    assert policy.check(passing[::-1], keys, marked)
    assert not policy.check(passing[:1], keys, marked)
    assert "another model" in policy.check(passing, keys, unmarked).refused[0]
    assert "changed after signing" in policy.check([forged, failing[1]], keys, unmarked).refused[0]
    assert "different models" in policy.check([passing[0], failing[1]], keys, ()).refused[0]


def test_a_digest_stands_in_for_data_that_is_not_at_hand(embedded, here, passing, policy_of):
    digest = embedded.client.upload_dataset(here / "ordinary.npz").sha256
    (here / "ordinary.npz").unlink()
    given = passing, embedded.client.public_keys(), here / "marked.safetensors"
    with pytest.raises(InputError, match="does not exist"):
        policy_of(POLICY).check(*given)
    pinned = f'{{ path = "ordinary.npz", sha256 = "{digest}" }}'
    assert policy_of(POLICY.replace('"ordinary.npz"', pinned)).check(*given)


def test_an_unreachable_service_is_no_verdict_and_leaves_no_earlier_pass(embedded, here):
    line = ["gate", "policy.toml", "marked.safetensors", *REPORTS]
    assert embedded.command(*line, cwd=here).returncode == 0
    done = servers.command(*line, cwd=here, url=f"http://127.0.0.1:{servers.free_port()}")
    assert done.returncode == 2
    assert "cannot be reached" in done.stderr
    assert junit_counts(here) == (1, 0, 1)
    assert "no verdict" in (here / "summary.md").read_text()
    assert not list((here / "certificates").iterdir())


def test_the_gate_signs_only_with_a_key_that_is_kept(here, monkeypatch):
    (here / "policy.toml").write_text(MODEL + INPUTS_CHECK)
    monkeypatch.setenv("XDG_DATA_HOME", str(here / "home"))
    monkeypatch.delenv("CI", raising=False)
    line, usual_folder = ["gate", "policy.toml", "marked.safetensors"], here / "home" / "certmark"

    refused = servers.command(*line, cwd=here)
    assert refused.returncode == 2
    assert "CERTMARK_SIGNING_KEY" in refused.stderr
    assert servers.command(*line, cwd=here, data=usual_folder).returncode == 0
    # The key is in the usual folder now, but a runner's home does not outlast its job.
    monkeypatch.setenv("CI", "true")
    assert servers.command(*line, cwd=here).returncode == 2


@pytest.mark.parametrize("name", ["<script>", "=1+1", "a|b", "[red]*a* `b` &amp; ![c](d)\\"])
def test_a_name_stays_text_in_every_report(embedded, here, name):
    shutil.copy(here / "marked.safetensors", here / name)
    policy = MODEL + WATERMARK_CHECK.replace('"watermark"', f"'{name}'")
    (here / "policy.toml").write_text(policy)
    done = embedded.command("gate", "policy.toml", name, *REPORTS, cwd=here)
    assert done.returncode == 0, done.stderr
    assert f"Model: {name}," in done.stdout

    case = ElementTree.parse(here / "junit.xml").find("*/testcase")
    assert (case.get("classname"), case.get("name")) == (name, name)
    html = MarkdownIt().enable("table").render((here / "summary.md").read_text())
    page = ElementTree.fromstring(f"<body>{html}</body>")
    assert page.find("h2").text == f"certmark: pass for {name}"
    assert [cell.text for cell in page.iter("td")][::3] == [name, "pass"]
    assert {"script", "img", "a", "em"}.isdisjoint(each.tag for each in page.iter())


def test_a_folders_stray_file_is_named_before_anything_is_uploaded(embedded, here, policy_of):
    (folder := here / "folder").mkdir()
    for name in ("config.json", "model.safetensors", ".env"):
        (folder / name).write_text("{}")
    before = list(embedded.client.models())
    with pytest.raises(CertmarkError, match=r"\.env\. Remove them"):
        policy_of(INPUTS_CHECK).gate(folder, embedded.client)
    assert list(embedded.client.models()) == before


def test_an_mlflow_signature_orders_the_columns_and_may_not_round_them(embedded, here, policy_of):
    import mlflow.onnx
    import pandas

    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[N,2] x) => (float[N,2] y)'
        "<float[2,2] w = {1, 0, 0, 1}> { y = MatMul(x, w) }"
    )
    frame, labels = pandas.DataFrame({"a": [0.9, 0.2, 0.8], "b": [0.1, 0.7, 0.3]}), [0, 1, 0]
    frame.assign(label=labels).to_csv(here / "rows.csv", index=False)
    policy = policy_of(INPUTS_CHECK.replace("ordinary.npz", "rows.csv"))

    def logged(name, example):
        signature = mlflow.models.infer_signature(example)
        mlflow.onnx.save_model(network, here / name, signature=signature, pip_requirements=[])
        return here / name

    decisions = []
    for order in ("ab", "ba"):
        folder = logged(order, frame[list(order)])
        served = np.array(mlflow.pyfunc.load_model(folder).predict(frame)["y"]).reshape(-1, 2)
        decisions.append(policy.gate(folder, embedded.client))
        assert decisions[-1].passed == (served.argmax(1) == labels).all() == (order == "ab")
    with pytest.raises(CheckError, match="columns b, a"):
        check_certificate(decisions[0].outcomes[0].envelope, embedded.client.public_keys(), folder)
    assert policy.gate(logged("spaced", frame.rename(columns={"b": " b"})), embedded.client)

    # The model's author must not choose which feature gets which entry of a list.
    listing = INPUTS_CHECK.replace("ordinary.npz", "rows.csv").replace("0.01", "[0.01, 0]")
    for order, count in (("ab", 0), ("ba", 1)):
        [outcome] = policy_of(listing).gate(here / order, embedded.client).outcomes
        assert sum("`epsilon` is a list" in each for each in outcome.objections) == count

    (here / "first.vnnlib").write_text(
        "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
        + "(assert (>= X_0 0.9)) (assert (<= X_0 1)) (assert (>= X_1 0)) (assert (<= X_1 0.1))"
        + "(assert (>= Y_1 Y_0))"
    )
    first = '[[check]]\nkind = "certify_property"\nproperty = "first.vnnlib"\n'
    [outcome] = policy_of(first).gate(folder, embedded.client).outcomes
    assert "X_0, X_1" in outcome.objections[0]
    unheld = logged("long", frame.rename(columns={"a": "a" * 300}))
    assert "X_0, X_1" in policy_of(first).gate(unheld, embedded.client).outcomes[0].objections[0]
    assert policy_of(f'[model]\nfeature_names = ["b", "a"]\n{first}').gate(folder, embedded.client)

    # A certificate that knew no names holds for the folder, unless it guessed a table's order.
    np.savez(here / "rows.npz", x=frame.to_numpy("f"), y=labels)
    arrays = policy_of(INPUTS_CHECK.replace("ordinary.npz", "rows.npz"))
    for rules, holds in ((arrays, True), (policy, False)):
        [made] = rules.gate(folder / "model.onnx", embedded.client).outcomes
        assert rules.check([made.envelope], embedded.client.public_keys(), folder).passed == holds
    with pytest.raises(InputError, match="round its inputs b, as whole"):
        policy.gate(logged("counts", frame.astype({"b": int})), embedded.client)


def test_a_table_too_wide_to_be_matched_by_name_passes_no_signature(embedded, here, policy_of):
    import mlflow.onnx
    import pandas

    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[N,1001] x) => (float[N,2] y)'
        "{ y = MatMul(x, w) }"
    )
    network.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(1001, 2, dtype="f"), "w"))
    frame = pandas.DataFrame(np.eye(2, 1001) * 0.9).add_prefix("gene ")
    frame.assign(label=[0, 1]).to_csv(here / "rows.csv", index=False)
    np.savez(here / "rows.npz", x=frame.to_numpy("f"), y=[0, 1])
    signature = mlflow.models.infer_signature(frame.iloc[:, ::-1])
    mlflow.onnx.save_model(network, here / "wide", signature=signature, pip_requirements=[])

    def gate(data):
        check = INPUTS_CHECK.replace("ordinary.npz", data)
        return policy_of(check).gate(here / "wide", embedded.client)

    with pytest.raises(CertmarkError, match="as arrays in that order"):
        gate("rows.csv")
    assert gate("rows.npz")

    source = embedded.client.upload_dataset(here / "rows.csv").id
    made = embedded.client.make_triggers(source=source, scheme="pattern", count=64).result
    check = (
        f'[[check]]\nkind = "certify_watermark"\ntriggers = "{made.dataset}"\nmethod = "interval"'
    )
    with pytest.raises(CertmarkError, match="as arrays in that order"):
        policy_of(f'{check}\nnorm = "inf"\nrequire = {{ ownership_radius = 1 }}').gate(
            here / "wide", embedded.client
        )
