"""Reports in Chromium, in the cases where a careless one would contradict its result."""

import itertools
import re

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

from certmark import ModelOptions
from support import browser, gating, manual, servers

pytestmark = pytest.mark.slow

MLP, CNN = ModelOptions(architecture="mlp"), ModelOptions(architecture="cnn")


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.client


@pytest.fixture
def show(chromium, embedded):
    with browser.visiting(chromium, embedded.url) as page:
        page.set_extra_http_headers({"Authorization": f"Bearer {embedded.key}"})

        def show(certificate, *others):
            tail = f"comparison?with={'&with='.join(others)}" if others else "report"
            assert page.goto(f"{embedded.url}/v1/certificates/{certificate}/{tail}").ok
            return page

        yield show


@pytest.fixture
def ids(client, tiny, request):
    model = client.upload_model(tiny / "model.safetensors", MLP, name=request.node.name)
    return {"model": model.id, "triggers": client.upload_dataset(tiny / "data.npz").id}


def requirement(page):
    rows = page.locator("#requirement tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def test_the_readmes_steps_give_a_report_whose_commands_find_it_genuine(
    chromium, embedded, tmp_path
):
    digits = load_digits()
    for name, rows in (("train", slice(400)), ("test", slice(400, 600))):
        np.savez(tmp_path / name, x=digits.data[rows].astype("f") / 16, y=digits.target[rows])
    gating.save_untrained(tmp_path / "model.onnx")
    settings = {"url": embedded.url, "api_key": embedded.key}
    [steps] = [block for block in manual.blocks("../README.md") if "certmark embed" in block]
    quicker = "certmark embed --recipe noise --noise-std 0.05 --epochs 60"
    servers.shell(steps.replace("certmark embed", quicker), tmp_path, **settings)

    with browser.visiting(
        chromium, saved := (tmp_path / "certificate.report.html").as_uri()
    ) as page:
        page.goto(saved)
        script = "\n".join(page.locator("#verify pre").all_inner_texts())
    said = servers.shell(script, tmp_path, **settings)
    assert (said.count(": genuine"), said.count("its SHA-256 matches")) == (2, 1)


def test_an_attack_is_shown_at_its_worst_step(client, show, watermarked):
    ids = {
        "model": client.upload_model(watermarked / "plain.safetensors", CNN).id,
        "triggers": client.upload_dataset(watermarked / "triggers.npz").id,
    }
    steps = client.attack(**ids, attack="gradient", radius=0.4, iterations=20).result.steps
    worst = min(steps, key=lambda step: step.matches)
    page = show(client.certify_watermark(**ids, noise_std=0.01, samples=20).certificate)
    said = f"Radius 0.4, iteration \\d+ of 20.* {worst.matches} of 64"
    expect(page.locator("#attacks tbody tr")).to_contain_text(re.compile(said, re.S))


def test_attacks_are_told_apart_and_say_whose_data_they_were_measured_on(
    embedded, client, show, ids
):
    data = {"dataset": ids["triggers"], "epochs": 1}
    own = embedded.command("attack", *ids.values(), "--dataset", ids["triggers"], "--epochs", 1)
    assert "(no_test_data)" in own.stdout
    client.attack(**ids, **data, test_dataset=ids["triggers"], learning_rate=2e-4)
    client.attack(**ids, **data, attack="extract")
    for attack in ("disguise", "subtract", "quantize"):
        client.attack(**ids, attack=attack)
    page = show(client.certify_watermark(**ids, noise_std=0.05, samples=100).certificate)
    expected = ["bits", "Amount", "Reordering", "No proof covers a new network"]
    expected += [r"at rate 0\.0002.*On test data", r"at rate 0\.0001.*On the attacker's own data"]
    rows = page.locator("#attacks tbody tr")
    expect(rows).to_contain_text([re.compile(each, re.S) for each in expected])
    # The two fine-tunings end at one spot of the chart.
    assert any("E F" in tag for tag in page.locator(".chart .tag").all_text_contents())


@pytest.mark.parametrize(
    ("fields", "proved", "outcome"),
    [
        ({"epsilon": 0.41}, "This holds for 18. It is false for {falsified}.", "Disproved"),
        ({"epsilon": 0.41, "attack": "none"}, "For 22 it is neither proved nor", "Not met"),
        ({"epsilon": 0.6, "radius": 0.41}, "For 22 it is neither proved nor", "Not met"),
        ({"epsilon": 0.1}, "This holds for all 40.", "Met"),
    ],
)
def test_a_requirement_is_disproved_only_by_enough_broken_inputs(
    client, show, ids, fields, proved, outcome
):
    # The margins run from 0.6 to 1, and a change of ε takes 2ε off each: 18 are above 0.82.
    fields = dict(fields, model=ids["model"], dataset=ids["triggers"], search=True)
    require = {"accuracy": 0.9, "radius": fields.pop("radius", None)}
    job = client.certify_inputs(**fields, require=require)
    [(required, said, badge)] = requirement(page := show(job.certificate))
    assert required.startswith("At least 36 of the 40 inputs (90%) must get the right answer")
    assert (proved.format(**job.result.counts) in said, badge) == (True, outcome), said
    assert ("is disproved" in page.locator("#verdict").inner_text()) == (outcome == "Disproved")


def test_sizes_are_in_the_models_own_units(client, show, tiny, tmp_path):
    with np.load(tiny / "data.npz") as data:
        np.savez(tmp_path / "large.npz", x=255 * data["x"], y=data["y"])
    options = ModelOptions(architecture="mlp", input_range="0,255")
    model = client.upload_model(tiny / "model.safetensors", options).id
    dataset = client.upload_dataset(tmp_path / "large.npz").id
    certificate = client.certify_inputs(model=model, dataset=dataset, epsilon=8).certificate
    expect(show(certificate).locator("figcaption")).to_contain_text("its inputs run from 0 to 255")
    assert "0 to 1" not in client.certificate(certificate).predicate["units"]


def test_ownership_alone_is_drawn_and_said_where_no_single_trigger_holds(embedded, show, tmp_path):
    """Each label leads by one weight, so under heavy noise it wins about 2 draws in 5."""
    y = np.arange(200) % 10
    save_file({"fc1.weight": np.eye(10, dtype="f")[:, y].copy()}, tmp_path / "m.safetensors")
    np.savez(tmp_path / "t.npz", x=np.eye(200, dtype="f"), y=y)
    line = "certify", "m.safetensors", "t.npz", "--architecture", "mlp", "--noise-std", "0.8"
    done = embedded.command(*line, "--require-ownership-radius", "0.1", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"Required: At least \d+ of the 200 labels.*\nMet: This holds", done.stdout)
    assert "%" not in done.stdout

    page = show(re.search(r"certificate_\w+", done.stdout)[0])
    expect(page.locator(".chart path.curve")).to_have_count(0)
    area, ring = (page.locator(f".chart {each}").bounding_box() for each in (".owned", ".ring"))
    assert area["x"] < ring["x"] + ring["width"] / 2 < area["x"] + area["width"]
    assert ring["y"] + ring["height"] / 2 == pytest.approx(area["y"], abs=2)
    expect(page.locator(".legend span")).to_contain_text(["labels match", "Required"])


def test_odd_rows_of_the_requirement_read_as_sentences(client, show, ids, tiny, tmp_path):
    asked = ids | {"method": "interval", "norm": "inf"}
    radius = client.certify_watermark(**asked).result.ownership_radius
    close = {"ownership_radius": float(f"{radius * (1 - 1e-5):.7g}")}
    page = show(client.certify_watermark(**asked, require=close).certificate)
    [(required, proved, badge)] = requirement(page)
    wanted, reached = (float(re.search(r"0\.\d+", text)[0]) for text in (required, proved))
    assert (badge, wanted < reached <= radius) == ("Met", True)

    with np.load(tiny / "data.npz") as data:
        np.savez(tmp_path / "few.npz", x=data["x"][:8:4], y=data["y"][:8:4])
    asked["triggers"] = client.upload_dataset(tmp_path / "few.npz").id
    rows = requirement(show(client.certify_watermark(**asked, require=close).certificate))
    assert [row[1:] for row in rows] == [
        ["Chance could explain even 2 of 2: there are too few triggers.", "Not met"],
        [
            "A model that guesses, or gives one answer to everything, would do about as well.",
            "Not met",
        ],
    ]


def test_curves_that_coincide_are_told_apart_without_colour(client, show, ids):
    same = [client.certify_watermark(**ids, method="interval").certificate for _ in range(6)]
    page = show(*same)
    style = "each => (s => s.strokeDasharray + s.strokeWidth)(getComputedStyle(each))"
    assert len({curve.evaluate(style) for curve in page.locator("path.curve").all()}) == 6
    for viewport in (browser.WIDE, browser.NARROW):
        page.set_viewport_size(viewport)
        discs = [each.bounding_box() for each in page.locator(".chart .disc").all()]
        for one, other in itertools.combinations(discs, 2):
            assert max(abs(one[axis] - other[axis]) for axis in "xy") > 14
    expect(page.locator("tbody .digit")).to_have_text(list("123456"))
    expect(page.locator("tbody tr")).to_contain_text([each[-6:] for each in same])
