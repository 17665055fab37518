"""What a report says, set against what its certificate proves."""

import html
import io
import math
import re
import shutil

import numpy as np
import pytest
from pypdf import PdfReader
from scipy import stats

from certmark import Client, ModelOptions, Requirement
from support import browser, servers

pytestmark = pytest.mark.slow

MLP = ModelOptions(architecture="mlp")
PASSING = {"noise_std": 0.03, "samples": 1000, "require": Requirement(accuracy=0.9, radius=0.05)}


def words(page, part="main"):
    """The text of one tag, or of the tag with that id."""
    text = page.decode() if isinstance(page, bytes) else page
    found = re.search(rf'<({part})>(.*?)</\1>|<(\w+)[^>]* id="{part}">(.*?)</\3>', text, re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", found[2] or found[4])).split())


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.client


@pytest.fixture(scope="module")
def ids(client, tiny):
    model = client.upload_model(tiny / "model.safetensors", MLP, name="reported")
    return {"model": model.id, "triggers": client.upload_dataset(tiny / "data.npz").id}


@pytest.fixture(scope="module")
def passed(client, ids):
    return client.certify_watermark(**ids, **PASSING)


def test_a_pass_opens_with_a_claim_that_is_rounded_down(client, ids):
    passed = client.certify_watermark(**ids, **PASSING, method="randomized_smoothing")
    # At this noise every draw hits, and Clopper-Pearson then has a closed form.
    assert {each.hits for each in passed.result.triggers} == {1000}
    radius = 0.03 * stats.norm.ppf((0.001 / 41) ** (1 / 1000))
    page = client.report(passed.certificate)
    assert words(page, "verdict").startswith("Pass The requirement was proved, for the smoothed")
    claim = words(page, "claim")
    assert f"shorter than {math.floor(radius * 1e4) / 1e4} in ℓ2" in claim
    assert re.search("the smoothed model keeps at least half of the 40 triggers", claim)
    assert "enough to prove ownership" not in claim
    assert "Uploaded: no proof of ownership" in words(page)
    assert "The model as deployed." in words(page, "limits")


def test_the_verdict_leads_and_the_published_bound_is_drawn(client, passed):
    page = client.report(passed.certificate)
    order = [b'id="verdict"', b'id="claim"', b'class="published"', b'id="limits"', b'id="verify"']
    assert sorted(order, key=page.index) == order


@pytest.mark.parametrize(
    ("fields", "said", "unsaid"),
    [
        ({"require": {"ownership_radius": 9}}, "Fail The requirement was not proved", "Met "),
        ({}, "No verdict No requirement was set", "Pass"),
        ({"noise_std": 50}, "No radius is proved for half of the triggers", "keeps at least"),
        (
            {"parameters": ["fc2.bias"]},
            "any change to 1 chosen tensor, and to no other",
            "to the weights",
        ),
        ({"method": "certified_watermarks"}, "triggers in the median draw", "triggers under"),
        (
            {"method": "interval", "noise_std": None},
            "the model as certmark read it keeps",
            "smoothed",
        ),
    ],
)
def test_the_words_follow_what_was_proved(client, ids, fields, said, unsaid):
    job = client.certify_watermark(**ids, **{"noise_std": 0.05, "samples": 200} | fields)
    text = words(client.report(job.certificate))
    assert said in text
    assert unsaid not in text


def test_a_collapsed_model_shows_no_watermark(client, ids, tmp_path):
    np.savez(tmp_path / "one.npz", x=np.tile(np.float32([0, 1, 0, 0]), (40, 1)), y=np.ones(40, int))
    triggers = client.upload_dataset(tmp_path / "one.npz").id
    require = Requirement(accuracy=0.9, radius=0.01)
    job = client.certify_watermark(
        model=ids["model"], triggers=triggers, noise_std=0.1, require=require
    )
    page = client.report(job.certificate)
    assert words(page, "claim").startswith("This shows no watermark")
    assert words(page, "verdict").startswith("Fail")
    assert "Not met" in words(page, "requirement")


def test_an_input_report_counts_as_the_closed_form_does(client, ids):
    # The margin is the brightest feature, from 0.6 to 1, and a change of ε takes 2ε off it.
    proved = int((np.linspace(0.6, 1, 40) > 2 * 0.41).sum())
    job = client.certify_inputs(
        model=ids["model"], dataset=ids["triggers"], epsilon=0.41, require={"accuracy": 0.5}
    )
    page = client.report(job.certificate)
    assert words(page, "claim").startswith(
        f"With certainty, the model as certmark read it gets {proved} of these 40 inputs right"
    )
    assert f"up to 0.41 in ℓ∞. This holds for {proved}." in words(page, "requirement")
    assert "Any other input." in words(page, "limits")


def test_the_order_of_the_triggers_leaves_no_trace(client, ids, tiny, tmp_path):
    data, radii, pages = np.load(tiny / "data.npz"), [], []
    for seed in (0, 1):
        order = np.random.default_rng(seed).permutation(40)
        np.savez(tmp_path / "data.npz", x=data["x"][order], y=data["y"][order])
        triggers = client.upload_dataset(tmp_path / "data.npz").id
        job = client.certify_watermark(
            model=ids["model"], triggers=triggers, method="interval", norm="inf"
        )
        radii.append([each.radius for each in job.result.triggers])
        page = client.report(job.certificate).decode()
        pages.append(re.sub(r"[0-9a-f]{28,}|verify-\w+|[\d-]+ [\d:]+ UTC", "", page))
    assert radii[0] != radii[1]
    assert pages[0] == pages[1]


def test_attacks_share_the_axis_and_are_inside_only_where_the_proof_holds(server, tiny):
    client = server.client
    model = client.upload_model(tiny / "model.safetensors", MLP, name="attacked").id
    ids = {"model": model, "triggers": client.upload_dataset(tiny / "data.npz").id}
    whole, part, cubic = (
        client.certify_watermark(**ids, noise_std=0.05, samples=200, **fields).certificate
        for fields in ({}, {"parameters": ["fc2.bias"]}, {"norm": 3})
    )
    assert b'id="attacks"' not in client.report(whole)
    for radius in (0.01, 0.5):
        client.attack(**ids, attack="gradient", radius=radius, iterations=8)

    page = client.report(whole)
    assert re.findall("(Yes|No)The proof reaches", words(page, "attacks")) == ["No", "Yes"]
    ticks = re.findall(r'x="([\d.]+)%" y="100%"[^>]*>([\d.]+)<', page.decode())
    furthest = max(
        map(
            float,
            re.findall(
                r'class="dot attack" cx="([\d.]+)%" cy="[\d.]+%" r="4.5"/>\n', page.decode()
            ),
        )
    )
    assert furthest / 100 * float(ticks[-1][1]) == pytest.approx(0.5, rel=0.01)
    assert words(client.report(part), "attacks").count("what the proof holds fixed") == 2
    assert "Gradient" not in words(client.report(cubic), "attacks")


def test_a_pipeline_gets_the_report_without_the_attacks(as_pipeline, client, ids, passed):
    client.attack(**ids, attack="prune")
    with Client(**as_pipeline) as pipeline:
        theirs, ours = pipeline.report(passed.certificate), client.report(passed.certificate)
    assert words(theirs, "claim") == words(ours, "claim")
    assert b"Pruning" in ours
    assert b"Pruning" not in theirs
    assert b"dot attack" not in theirs
    assert "shown to an owner's key only" in words(theirs)


def test_a_revocation_comes_first_and_no_claim_is_left(embedded, client, ids, passed):
    require = Requirement(accuracy=0.9, radius=0.01)
    certificate = client.certify_watermark(**ids, noise_std=0.05, require=require).certificate
    assert re.search(r"Pass.*Met.*keeps at least", words(client.report(certificate)))
    client.revoke(certificate, "<b>wrong</b> triggers")
    assert " revoked " in embedded.command("list", "certificates", "--limit", "1").stdout
    page = client.report(certificate)
    assert page.index(b'id="verdict"') < page.index(b"<h1>")
    assert re.fullmatch("Revoked Do not rely .* <b>wrong</b> triggers", words(page, "verdict"))
    assert not re.search(r"Pass|keeps at least|Met|accuracy", words(page))
    path = f"/v1/certificates/{passed.certificate}/comparison"
    assert "was revoked" in embedded.http.get(path, params={"with": certificate}).json()["detail"]


def test_curves_that_measure_different_things_are_not_compared(embedded, client, ids, passed):
    other = client.certify_watermark(**ids, method="interval", norm="inf").certificate
    path = f"/v1/certificates/{passed.certificate}/comparison"
    refused = embedded.http.get(path, params={"with": other})
    assert (refused.status_code, refused.json()["code"]) == (422, "not_comparable")
    assert embedded.http.get(path, params={"with": "certificate_0"}).status_code == 404


def test_pages_may_load_nothing_from_elsewhere(embedded, passed):
    for path in ("/", "/console/main.js", f"/v1/certificates/{passed.certificate}/report"):
        policy = embedded.http.get(path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|http|data:", policy)
    assert embedded.http.get("/console/rendering.py").status_code == 404


def test_a_saved_report_stands_alone_prints_and_its_commands_work(
    embedded, chromium, tiny, tmp_path
):
    name = "<script>=1+1 a|b $(x)'.safetensors"
    shutil.copy(tiny / "model.safetensors", tmp_path / name)
    flags = ["--architecture", "mlp", "--noise-std", "0.05", "--out", "saved/a.json"]
    done = embedded.command("certify", name, tiny / "data.npz", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert name in embedded.command("list", "certificates", "--limit", "1").stdout

    saved = (tmp_path / "saved" / "a.report.html").as_uri()
    with browser.visiting(chromium, saved) as page:
        page.goto(saved)
        assert page.locator("h1").inner_text() == name
        assert page.locator("script").count() == 0
        printed = [each.extract_text() for each in PdfReader(io.BytesIO(page.pdf())).pages]
        script = "\n".join(page.locator("#verify pre").all_inner_texts())
    assert 2 <= len(printed) <= 3
    for number, text in enumerate(printed, 1):
        assert f"Page {number} of {len(printed)}" in text

    (empty := tmp_path / "empty").mkdir()
    said = servers.shell(script, empty, url=embedded.url, api_key=embedded.key)
    assert (said.count(": genuine"), said.count("its SHA-256 matches")) == (2, 1)
