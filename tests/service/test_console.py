"""The console, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from certmark import Client, ModelOptions, check_certificate
from support import browser, servers

pytestmark = pytest.mark.slow

NAMES = ["<script>alert(1)</script>", "=1+1", "a|b", "\"><img src=x onerror=alert(1)>'"]


@pytest.fixture(scope="module")
def key(embedded):
    """Of a project of its own, so that the lists hold only what these tests put there."""
    line = "keys", "create", "console", "--project", "console", "--role", "owner"
    return servers.command(*line, **embedded.settings).stdout.strip()


@pytest.fixture(scope="module")
def client(embedded, key):
    with Client(embedded.url, key) as client:
        yield client


@pytest.fixture
def page(chromium, embedded):
    with browser.visiting(chromium, f"{embedded.url}/") as page:
        page.goto(embedded.url)
        yield page


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def upload(page, kind, file, name, **fields):
    form = page.locator("#upload")
    form.get_by_role("radio", name=kind).check()
    form.get_by_label("Files").set_input_files(file)
    for label, value in {"Name": name, **fields}.items():
        form.get_by_label(label, exact=True).fill(value)
    with page.expect_response(lambda response: response.request.method == "POST") as sent:
        form.get_by_role("button", name="Upload").click()
    expect(form.get_by_role("button", name="Upload")).to_be_enabled()
    return sent.value.json().get("id")


def start(page, **fields):
    """Returns what the service answered."""
    form = page.locator("#certify")
    for name, value in fields.items():
        field = form.locator(f"[name='{name.replace('require_', 'require.')}']:visible")
        is_choice = name in ("model", "triggers", "dataset", "method")
        field.select_option(value) if is_choice else field.fill(value)
    with page.expect_response(lambda response: response.request.method == "POST") as sent:
        form.get_by_role("button", name="Start").click()
    expect(form.get_by_role("button", name="Start")).to_be_enabled()
    return sent.value.json()


def tiny_uploads(client, tiny, name=None):
    options = ModelOptions(architecture="mlp")
    model = client.upload_model(tiny / "model.safetensors", options, name=name)
    return {
        "model": model.id,
        "triggers": client.upload_dataset(tiny / "data.npz", name=name).id,
    }


def test_from_signing_in_to_comparing_curves(page, key, client, tiny):
    sign_in(page, f"  {key} ")
    model = upload(page, "Model", tiny / "model.safetensors", "brightest", Architecture="mlp")
    triggers = upload(page, "Triggers or data", tiny / "data.npz", "by hand")
    expect(page.locator(f"#{model}")).to_contain_text("40 weights")
    expect(page.locator(f"#{triggers}")).to_contain_text("40 inputs · uploaded labels")

    certificates = []
    for radius, verdict in (("0.05", "Pass"), (" 9 ", "Fail")):
        wanted = {"noise_std": "0.05", "require_accuracy": "0.9", "require_radius": radius}
        job = start(page, model=model, triggers=triggers, **wanted)
        assert job["settings"]["require"]["radius"] == float(radius)
        expect(page.locator(f"#{job['id']} .badge")).to_have_text("Finished")
        certificates.append(client.job(job["id"]).certificate)
        expect(page.locator(f"#{certificates[-1]} .badge")).to_have_text(verdict)

    page.locator(f"#{certificates[0]}").get_by_role("button", name="Report").click()
    frame = page.frame_locator("iframe")
    expect(frame.locator("#verdict > b")).to_have_text("Pass")
    expect(frame.locator("#verdict")).to_have_css("display", "flex")  # The policy let the style in.
    with page.expect_download() as saved:
        page.get_by_role("link", name="Save certificate").click()
    envelope, keys = saved.value.path().read_bytes(), client.public_keys()
    assert check_certificate(envelope, keys, tiny / "model.safetensors").verdict == "pass"
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open to print").click()
    expect(opened.value.locator("#verdict")).to_have_css("display", "flex")
    opened.value.close()
    page.get_by_role("button", name="Close").click()

    for certificate in certificates:
        expect(page.get_by_role("button", name="Compare")).to_be_disabled()
        page.locator(f"#{certificate}").get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare").click()
    expect(frame.locator("path.curve")).to_have_count(2)
    expect(frame.locator(".badge")).to_have_text(["Fail", "Pass"])
    page.keyboard.press("Escape")

    page.reload()
    expect(page.locator(f"#{model}")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "brightest" not in page.content()
    assert key not in json.dumps(page.evaluate("[sessionStorage, localStorage]"))


def test_progress_shows_and_a_job_can_be_cancelled(page, key, client, tiny):
    ids = tiny_uploads(client, tiny, "watched")
    sign_in(page, key)
    job = start(page, **ids, noise_std="0.05", samples="10000000")["id"]
    row = page.locator(f"#{job}")
    try:
        expect(row.locator(".badge")).to_have_text("Running")
        expect(row.locator("progress")).not_to_have_js_property("value", 0)
        row.get_by_role("button", name="Cancel").click()
        expect(row.locator(".badge")).to_have_text("Cancelled")
        assert client.job(job).status == "cancelled"
    finally:
        client.cancel(job)


def test_mistakes_are_named_and_what_was_typed_stays(page, key, client, tiny, tmp_path):
    ids = tiny_uploads(client, tiny, "mistaken")
    for typed, said in (("wrong", "not known here"), ("“quoted”", "plain ASCII")):
        sign_in(page, typed)
        expect(page.locator("#sign-in [role=alert]")).to_contain_text(said)
    sign_in(page, key)

    start(page, **ids, noise_std="0,5")
    expect(page.locator("#certify [role=alert]")).to_contain_text("noise_std: Input should be")
    expect(page.get_by_label("Noise")).to_have_value("0,5")

    page.get_by_role("radio", name="Inputs").check()
    job = start(page, dataset=ids["triggers"], epsilon="0.1", limit="8")
    assert (job["kind"], job["settings"]["epsilon"]) == ("certify_inputs", 0.1)
    expect(page.locator("#certify [role=alert]")).to_be_hidden()

    (tmp_path / "notes.onnx").write_text("not a model")
    rejected = upload(page, "Model", tmp_path / "notes.onnx", "")
    expect(page.locator(f"#{rejected} .badge")).to_have_text("Rejected")
    detail = client.model(rejected).error.detail
    expect(page.locator(f"#{rejected} .note")).to_have_text(detail.replace("`", ""))
    expect(page.locator(f"option[value={rejected}]")).to_have_count(0)


def test_names_stay_text_and_a_phone_needs_no_sideways_scrolling(page, key, client, tiny, tmp_path):
    names, made = [*NAMES, "w" * 200], []
    for name in names:
        ids = tiny_uploads(client, tiny, name)
        job = client.certify_watermark(**ids, noise_std=0.05, samples=100)
        made.append((ids["model"], ids["triggers"], job.id, job.certificate))
    page.set_viewport_size(browser.NARROW)
    sign_in(page, key)
    frame = page.frame_locator("iframe")
    for name, (model, triggers, job, certificate) in zip(names, made, strict=True):
        for row in (model, triggers, certificate):
            expect(page.locator(f"#{row} b")).to_have_text(name)
        expect(page.locator(f"#{job}")).to_contain_text(name)
        expect(page.locator(f"option[value={model}]")).to_contain_text(name)
        page.locator(f"#{certificate}").get_by_role("button", name="Report").click()
        expect(frame.locator("h1")).to_have_text(name)
        assert browser.fits(page.frames[-1])
        expect(page.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Close").click()
        page.locator(f"#{certificate}").get_by_role("checkbox").check()
    assert browser.fits(page)
    page.get_by_role("button", name="Compare").click()
    expect(frame.locator("td b")).to_have_text(names[::-1])
    assert browser.fits(page.frames[-1])
    expect(page.locator("main script, main img")).to_have_count(0)


def test_a_revoked_certificate_shows_no_verdict(page, key, client, tiny):
    require = {"accuracy": 0.9, "radius": 0.01}
    ids = tiny_uploads(client, tiny, "withdrawn")
    job = client.certify_watermark(**ids, noise_std=0.05, require=require)
    sign_in(page, key)
    row = page.locator(f"#{job.certificate}")
    expect(row.locator(".badge")).to_have_text("Pass")
    client.revoke(job.certificate, "a mistake")
    page.get_by_role("button", name="Refresh").click()
    expect(row.locator(".badge")).to_have_text("Revoked")
    expect(row.get_by_role("checkbox")).to_be_disabled()


def test_no_worker_a_lost_connection_and_a_revoked_key_are_each_said(chromium, new_cluster, tiny):
    with new_cluster() as server, browser.visiting(chromium, f"{server.url}/") as page:
        made = servers.command("keys", "create", "ci", "--role", "pipeline", **server.settings)
        page.goto(server.url)
        sign_in(page, made.stdout.strip())
        expect(page.locator("[name=model]")).to_have_text("Upload one first")
        model = upload(page, "Model", tiny / "model.safetensors", "", Architecture="mlp")
        triggers = upload(page, "Triggers or data", tiny / "data.npz", "")
        for row in (model, start(page, model=model, triggers=triggers)["id"]):
            expect(page.locator(f"#{row} .badge")).to_have_text("Waiting")
            expect(page.locator(f"#{row} .note")).to_contain_text("No worker is alive")

        page.context.set_offline(True)
        expect(page.locator("#trouble")).to_have_text("The service cannot be reached.")
        page.context.set_offline(False)
        expect(page.locator("#trouble")).to_be_hidden()

        servers.command("keys", "revoke", made.stdout.strip(), **server.settings)
        expect(page.locator("#sign-in [role=alert]")).to_contain_text("revoked")
        expect(page.locator(f"#{model}")).to_have_count(0)
