"""The console, in Chromium."""

import json
import re
from datetime import UTC, date, datetime, timedelta

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from certmark import ModelOptions, check_certificate, check_trace
from certmark_core.schemas.inspection import Inspect
from certmark_store.tables import Job
from support import browser, digits, servers
from support.console import (
    field,
    fill_job,
    prepare_upload,
    press,
    row,
    saved,
    sign_in,
    start,
    tab,
    upload,
)
from support.properties import save_property
from support.stored import transaction

pytestmark = pytest.mark.slow

NAMES = ["<script>alert(1)</script>", "=1+1", "a|b", "\"><img src=x onerror=alert(1)>'"]
TRIGGERS, MLP = "Certify triggers", ModelOptions(architecture="mlp")
PASSING = {"noise_std": 0.05, "require": {"accuracy": 0.9, "radius": 0.01}}


@pytest.fixture
def project(shared_embedded):
    """Its lists hold only what the one test puts there."""
    with shared_embedded.new_project() as server:
        yield server


@pytest.fixture
def page(chromium, project):
    with browser.visiting(chromium, f"{project.url}/") as page:
        page.goto(project.url)
        yield page


def tiny_uploads(client, tiny, name=None):
    return {
        "model": client.upload_model(tiny / "model.safetensors", MLP, name=name).id,
        "triggers": client.upload_dataset(tiny / "data.npz", name=name).id,
    }


def test_from_signing_in_to_comparing_curves_on_a_cluster_behind_a_prefix(chromium, cluster, tiny):
    client, key = cluster.client, cluster.key
    with (
        servers.proxy(cluster.url, "/tools/certmark") as url,
        browser.visiting(chromium, f"{url}/") as page,
    ):
        page.goto(f"{url}/")
        sign_in(page, f"  {key} ")
        expect(page.locator("#caller")).to_have_text(f"{cluster.project} · owner")
        model = upload(
            page, "Model", tiny / "model.safetensors", Name="brightest", Architecture="mlp"
        )
        triggers = upload(page, "Data", tiny / "data.npz", Name="by hand")
        expect(page.locator("#sent li")).to_contain_text(["40 inputs · uploaded", "40 weights"])

        certificates = []
        for radius, verdict in (("0.05", "Pass"), (" 9 ", "Fail")):
            wanted = {"noise_std": "0.05", "require_accuracy": "0.9", "require_radius": radius}
            job = start(page, TRIGGERS, model=model, triggers=triggers, **wanted)
            assert job["settings"]["require"]["radius"] == float(radius)
            expect(row(page, job["id"]).locator(".badge")).to_have_text(verdict)
            certificates.append(client.job(job["id"]).certificate)

        tab(page, "Certificates")
        press(row(page, certificates[0]), "Report")
        frame = page.frame_locator("iframe")
        expect(frame.locator("#verdict > b")).to_have_text("Pass")
        expect(frame.locator("#verdict")).to_have_css("display", "flex")  # Its style was let in.
        with page.expect_download() as download:
            page.get_by_role("link", name="Save certificate").click()
        envelope, keys = download.value.path().read_bytes(), client.public_keys()
        assert check_certificate(envelope, keys, tiny / "model.safetensors").verdict == "pass"
        with page.expect_popup() as opened:
            page.get_by_role("link", name="Open to print").click()
        expect(opened.value.locator("#verdict")).to_have_css("display", "flex")
        opened.value.close()
        press(page, "Close")

        for certificate in certificates:
            expect(page.locator("#compare")).to_be_disabled()
            row(page, certificate).get_by_role("checkbox").check()
        page.locator("#compare").click()
        expect(frame.locator("path.curve")).to_have_count(2)
        expect(frame.locator(".badge")).to_have_text(["Pass", "Fail"])
        page.keyboard.press("Escape")

        page.get_by_role("link", name="API").click()
        page.locator(".opblock", has_text="/healthz").locator("button").first.click()
        press(page, "Execute")
        expect(page.locator(".request-url")).to_contain_text(f"{url}/healthz")
        expect(page.locator(".live-responses-table")).to_contain_text('"ok"')

        page.goto(f"{url}/#list=models")
        expect(row(page, model)).to_be_visible()
        press(page, "Sign out")
        expect(page.get_by_label("API key")).to_be_visible()
        assert "brightest" not in page.content()
        assert key not in json.dumps(page.evaluate("[sessionStorage, localStorage]"))


def test_an_owner_fingerprints_embeds_and_tests_a_suspect(page, project, tmp_path):
    client = project.client
    owner = digits.owner_of_digits(client, tmp_path)
    sign_in(page, project.key)

    def ended(task, badge="Finished", **fields):
        found = row(page, job := start(page, task, **fields)["id"])
        expect(found.locator(".badge")).to_have_text(badge)
        return found, client.job(job).result

    shown, copy = ended("Fingerprint a copy", model=owner.model, recipient="Acme", strength="0.1")
    expect(shown).to_contain_text(re.compile("Recipient: Acme.*removes this copy's mark"))
    leaked = saved(page, shown, "Save model")
    assert leaked.suggested_filename == "Acme - model.safetensors"
    leaked.save_as(path := tmp_path / "leaked.safetensors")
    suspect = upload(page, "Model", path, Architecture="none")
    asked = {"model": copy["model"], "require_relative_radius": "0.01"}
    expect(ended("Certify a fingerprint", "Pass", **asked)[0]).to_contain_text("for Acme")
    for key, count in ((project.key, 1), (project.new_key("pipeline"), 0)):
        for name in ("models", "certificates"):
            path, headers = f"/v1/summaries/{name}", {"Authorization": f"Bearer {key}"}
            assert len(project.http.get(f"{path}?q=acme", headers=headers).json()["items"]) == count
            assert project.http.get(path, headers=headers).text.count("Acme") == count
    shown, _ = ended("Trace a fingerprint", "Detected", model=suspect, original=owner.model)
    expect(shown).to_contain_text("the copy made for 'Acme'")
    evidence = saved(page, shown, "Save evidence.zip").path()
    assert [each.recipient for each in check_trace(evidence, client.public_keys()).named] == [
        "Acme"
    ]

    triggers = ended("Make triggers", model=owner.model, name="mine")[1]["dataset"]
    asked = {"triggers": triggers, "epochs": "15", "noise_std": "0.01"} | owner.data
    shown, marked = ended("Embed triggers", model=owner.model, **asked)
    expect(shown).to_contain_text("Accuracy on test data went from")
    ended("Test for triggers", "Detected", model=marked["model"], triggers=triggers)
    shown, _ = ended("Test for triggers", "Not detected", model=owner.innocent, triggers=triggers)
    expect(shown.get_by_text("does not carry the watermark")).to_be_visible()

    waved = ended("Mark the scores", model=owner.model, probes=owner.data["dataset"])[1]
    ended("Test for extraction", "Detected", model=waved["model"], mark=waved["mark"])
    tab(page, "Fingerprints")
    expect(row(page, copy["fingerprint"])).to_contain_text("Acme")


def test_a_property_and_smoothed_inputs_are_certified(page, project, tiny, tmp_path):
    ids = tiny_uploads(project.client, tiny)
    sign_in(page, project.key)
    file = save_property(tmp_path / "p.vnnlib", [(0.6, 1)] + [(0, 0.5)] * 3, 4, "(>= Y_1 Y_0)")
    asked = upload(page, "Property", file)
    smoothing = {"method": "smoothing", "noise_std": "0.05", "epsilon": "0.05", "norm": "2"}
    for task, fields in (
        ("Certify a property", {"property": asked}),
        ("Certify inputs", smoothing | {"dataset": ids["triggers"], "require_accuracy": "0.9"}),
    ):
        job = start(page, task, model=ids["model"], **fields)["id"]
        expect(row(page, job).locator(".badge")).to_have_text("Pass")


def test_among_many_an_old_job_and_an_old_model_are_found_by_name(page, project, tiny, tmp_path):
    client = project.client
    ids = tiny_uploads(client, tiny, "Größe 100%")
    old = client.certify_watermark(**ids, **PASSING)
    week_ago = (datetime.now(UTC) - timedelta(days=7)).timestamp()
    with transaction(project) as session:
        session.execute(update(Job).filter_by(id=old.id).values(created_at=week_ago))
    for number in range(55):
        newer = client.upload_model(tiny / "model.safetensors", MLP, name=f"newer {number}").id
        if number > 35:
            client.inspect(model=newer)
    sign_in(page, project.key)
    rows, search = page.locator("#browse li"), page.locator("#filters").get_by_label("Search")
    expect(rows).to_have_count(15)

    search.fill("GRÖßE 100%")
    expect(rows).to_have_count(1)
    said = "Certify triggers: Größe 100%Triggers: Größe 100%.*Noise: 0.05.*Required radius: 0.01"
    expect(row(page, old.id)).to_contain_text(re.compile(said))
    search.fill("Inspect a model: newer 54")
    expect(rows).to_contain_text(["newer 54"])
    search.fill("1_0")
    expect(page.locator("#browse .state")).to_have_text("Nothing matches.")
    search.fill("")
    page.get_by_label("Up to").fill(str(date.today() - timedelta(days=3)))
    expect(rows).to_contain_text(["Größe"])
    page.get_by_label("Up to").fill("")
    page.get_by_label("Show").select_option(label="Inspect a model")
    expect(rows).to_contain_text(["newer 54", "newer 53"])
    press(page, "Show older")
    expect(rows).to_have_count(19)
    search.fill("größe")
    for name, found in (("Certificates", old.certificate), ("Models", ids["model"])):
        page.wait_for_url(re.compile("q=gr"))
        tab(page, name)
        expect(row(page, found)).to_be_visible()
        expect(rows).to_have_count(1)

    model = field(page, "model")
    expect(model).to_contain_text("Search to find older ones")
    page.get_by_role("searchbox", name="Search: Original").fill("größe")
    model.select_option(ids["model"])
    page.get_by_role("searchbox", name="Search: Original").fill("newer 7")
    expect(model).to_contain_text("newer 7")
    expect(model).to_have_value(ids["model"])


def test_a_running_job_stays_in_sight_and_can_be_cancelled(page, project, tiny):
    client = project.client
    ids = tiny_uploads(client, tiny, "watched")
    sign_in(page, project.key)
    job = start(page, TRIGGERS, **ids, noise_std="0.05", samples="10000000")["id"]
    shown = page.locator("#unfinished").locator(row(page, job))
    try:
        expect(shown.locator(".badge")).to_have_text("Running")
        expect(shown.locator("progress")).not_to_have_js_property("value", 0)
        for _ in range(16):
            client.cancel(client.submit(Inspect(model=ids["model"])).id)
        expect(page.locator("#browse li")).to_have_count(15)
        press(shown, "Cancel")
        expect(page.locator("#unfinished")).to_be_hidden()
        assert client.job(job).status == "cancelled"
        press(page, "Start")
        expect(page.locator("#unfinished li")).to_be_visible()
    finally:
        client.cancel(job)
        client.cancel(next(client.jobs()).id)


def test_a_rejected_upload_says_so_at_the_form_and_its_namesake_is_not_used(page, project, tiny):
    ids = tiny_uploads(project.client, tiny)
    sign_in(page, project.key)
    fill_job(page, TRIGGERS, **ids)
    file = {"name": "model.safetensors", "mimeType": "text/plain", "buffer": b"not a model"}
    rejected = upload(page, "Model", file, Architecture="mlp")
    expect(page.locator("#sent .badge")).to_have_text("Rejected")
    expect(page.locator("#sent .note")).to_contain_text(
        project.client.model(rejected).error.detail.rpartition("`")[2]
    )
    expect(field(page, "model")).to_have_value("")
    expect(page.locator(f"fieldset:enabled option[value={rejected}]")).to_have_count(0)
    press(page, "Start")
    assert list(project.client.jobs()) == []
    press(page, "Correct it")
    expect(page.get_by_label("Architecture")).to_have_value("mlp")
    expect(page.get_by_label("Files")).to_have_value(re.compile("model.safetensors"))


def test_a_second_upload_is_prepared_while_the_first_is_sent(page, project, tiny):
    held = []
    page.route("**/v1/models", held.append)
    sign_in(page, project.key)
    prepare_upload(page, "Model", tiny / "model.safetensors", Architecture="mlp")
    press(page, "Upload")
    expect(page.locator("#sent .badge")).to_have_text("Sending")
    prepare_upload(page, "Data", tiny / "data.npz", Name="second")
    held[0].continue_()
    expect(page.locator("#sent .badge")).to_have_text("Ready")
    press(page, "Upload")
    expect(page.locator("#sent .badge")).to_have_text(["Ready", "Ready"])
    assert [each.name for each in project.client.datasets()] == ["second"]
    assert [each.architecture for each in project.client.models()] == ["mlp"]


def test_two_presses_of_start_make_one_certificate(page, project, tiny):
    ids = tiny_uploads(project.client, tiny)
    sign_in(page, project.key)
    job = start(page, TRIGGERS, **ids, noise_std="0.05", samples="50")["id"]
    page.get_by_role("button", name="Start").dblclick()
    expect(page.locator("#start [role=status]")).to_contain_text("already started")
    expect(row(page, job).locator(".badge")).to_have_text("No verdict")
    expect(row(page, job)).to_contain_text("no proof of ownership")
    assert [each.job for each in project.client.certificates()] == [job]
    press(page, "Run it once more")
    expect(page.locator("#browse .badge")).to_have_text(["No verdict"] * 2)


def test_mistakes_name_the_field_on_the_screen_and_what_was_typed_stays(page, project, tiny):
    ids = tiny_uploads(project.client, tiny, "mistaken")
    for typed, said in (("wrong", "not known here"), ("“quoted”", "plain ASCII")):
        sign_in(page, typed)
        expect(page.locator("#sign-in [role=alert]")).to_contain_text(said)
    sign_in(page, project.key)
    alert = page.locator("#start [role=alert]")

    start(page, TRIGGERS, **ids, noise_std="0,5", require_accuracy="90")
    expect(alert).to_contain_text(re.compile("Noise: Input should be.*Share of triggers: Input"))
    expect(field(page, "noise_std")).to_have_value("0,5")
    expect(field(page, "require_accuracy")).to_have_attribute("aria-invalid", "true")
    start(page, TRIGGERS, noise_std="", require_accuracy="0.9")
    said = "To pass: Share of triggers goes with exactly one of Radius and Relative radius"
    expect(alert).to_contain_text(said)

    job = start(page, "Certify inputs", model=ids["model"], dataset=ids["triggers"], epsilon="0.1")
    assert (job["kind"], job["settings"]["epsilon"]) == ("certify_inputs", 0.1)
    expect(alert).to_be_hidden()


def test_back_closes_a_report_which_has_an_address_of_its_own(page, project, tiny):
    job = project.client.certify_watermark(**tiny_uploads(project.client, tiny), **PASSING)
    sign_in(page, project.key)
    press(row(page, job.id), "Report")
    verdict = page.frame_locator("iframe").locator("#verdict > b")
    expect(verdict).to_have_text("Pass")
    address = page.url
    assert job.certificate in address
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    expect(row(page, job.id)).to_be_visible()

    other = page.context.new_page()
    other.goto(address)
    sign_in(other, project.key)
    expect(other.frame_locator("iframe").locator("#verdict > b")).to_have_text("Pass")
    press(other, "Close")
    other.wait_for_url(lambda url: job.certificate not in url)
    expect(row(other, job.id)).to_be_visible()


def test_a_revocation_by_anyone_takes_the_pass_away(page, project, tiny):
    client = project.client
    ids = tiny_uploads(client, tiny)
    theirs, ours = (client.certify_watermark(**ids, **PASSING) for _ in "ab")
    sign_in(page, project.key)
    expect(row(page, theirs.id).locator(".badge")).to_have_text("Pass")
    client.revoke(theirs.certificate, "a mistake")
    expect(row(page, theirs.id).locator(".badge")).to_have_text("Revoked")
    tab(page, "Certificates")
    press(row(page, ours.certificate), "Revoke")
    page.get_by_label("Reason").fill("another")
    press(page.locator("#question"), "Revoke")
    expect(page.locator("#browse .badge")).to_have_text(["Revoked", "Revoked"])
    expect(row(page, ours.certificate).get_by_role("checkbox")).to_be_disabled()
    assert client.certificate(ours.certificate).revoked.reason == "another"


def test_an_owner_deletes_and_a_pipeline_is_offered_only_what_it_may_do(page, project, tiny):
    client = project.client
    job = client.certify_watermark(**(ids := tiny_uploads(client, tiny)), **PASSING)
    sign_in(page, project.new_key("pipeline"))
    expect(page.locator("#caller")).to_contain_text("pipeline")
    expect(page.get_by_label("Task").locator("option")).to_contain_text(["Certify"] * 4)
    expect(page.get_by_label("Task").locator("option")).to_have_count(4)
    expect(page.locator("#tabs")).not_to_contain_text("Fingerprints")
    for name, buttons in (("Jobs", ["Report"]), ("Certificates", ["Report"]), ("Models", [])):
        tab(page, name)
        expect(page.locator("#browse li")).to_have_count(1)
        expect(page.locator("#browse li button")).to_have_text(buttons)

    press(page, "Sign out")
    sign_in(page, project.key)
    question = page.locator("#question")
    press(row(page, job.id), "Delete")
    press(question, "Keep it")
    press(row(page, job.id), "Delete")
    press(question, "Delete")
    expect(page.locator("#browse li")).to_have_count(0)
    tab(page, "Models")
    press(row(page, ids["model"]), "Delete")
    press(question, "Delete")
    expect(question.get_by_role("alert")).to_contain_text("certificate")
    press(question, "Delete anyway")
    expect(page.locator("#browse .state")).to_have_text("No models yet.")
    assert (list(client.jobs()), list(client.models())) == ([], [])


def test_names_stay_text_and_a_phone_needs_no_sideways_scrolling(page, project, tiny):
    client, names, made = project.client, [*NAMES, "w" * 200], []
    for name in names:
        ids = tiny_uploads(client, tiny, name)
        job = client.certify_watermark(**ids, noise_std=0.05, samples=100)
        made.append({"Models": ids["model"], "Data": ids["triggers"], "Jobs": job.id})
        made[-1]["Certificates"] = job.certificate
    page.set_viewport_size(browser.NARROW)
    sign_in(page, project.key)
    for shown in made[0]:
        tab(page, shown)
        for name, rows in zip(names, made, strict=True):
            expect(row(page, rows[shown]).locator("bdi")).to_have_text(name)
        assert browser.fits(page)
    frame = page.frame_locator("iframe")
    for name, rows in zip(names, made, strict=True):
        expect(field(page, "model").locator(f"[value={rows['Models']}]")).to_contain_text(name)
        press(row(page, rows["Certificates"]), "Report")
        expect(frame.locator("h1")).to_have_text(name)
        assert browser.fits(page.frames[-1])
        expect(page.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)
        press(page, "Close")
        row(page, rows["Certificates"]).get_by_role("checkbox").check()
    page.locator("#compare").click()
    expect(frame.locator("td b")).to_have_text(names)
    assert browser.fits(page.frames[-1])
    expect(page.locator("main script, main img")).to_have_count(0)


def test_no_worker_a_failed_list_and_a_revoked_key_are_each_said(chromium, new_cluster, tiny):
    with new_cluster() as server, browser.visiting(chromium, f"{server.url}/") as page:
        made = servers.command("keys", "create", "ci", "--role", "pipeline", **server.settings)
        page.goto(server.url)
        sign_in(page, made.stdout.strip())
        expect(field(page, "model")).to_have_text("Upload one first")
        model = upload(page, "Model", tiny / "model.safetensors", Architecture="mlp")
        triggers = upload(page, "Data", tiny / "data.npz")
        job = start(page, TRIGGERS, model=model, triggers=triggers)["id"]
        for shown in (page.locator("#sent li").last, row(page, job)):
            expect(shown.locator(".badge")).to_have_text("Waiting")
            expect(shown.locator(".note")).to_contain_text("No worker is alive")

        page.context.set_offline(True)
        tab(page, "Certificates")
        expect(page.locator("#trouble")).to_have_text("The service cannot be reached.")
        expect(page.locator("#browse .state")).to_have_text("This list could not be loaded.")
        page.context.set_offline(False)
        expect(page.locator("#browse .state")).to_have_text("No certificates yet.")
        expect(page.locator("#trouble")).to_be_hidden()

        servers.command("keys", "revoke", made.stdout.strip(), **server.settings)
        expect(page.locator("#sign-in [role=alert]")).to_contain_text("revoked")
        expect(row(page, job)).to_have_count(0)
