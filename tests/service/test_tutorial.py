"""The tutorial's own listings and commands, on the small network that it ends with."""

import csv
import re
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from certmark_core.certificates.envelope import read_unverified
from support import hub_folders, manual, servers
from support.versions import holder

pytestmark = pytest.mark.slow

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
TABLE, HUB = "A model of a table", "A Hugging Face model"


def save_listings(steps, folder):
    for listing, name in re.findall(r"```(?:python|toml)\n(# (\S+)\n.*?)```", steps, re.DOTALL):
        (folder / name).write_text(listing)


def test_the_tutorial_leads_to_an_alias_and_to_proof_of_ownership(embedded, registry, tmp_path):
    # Step 1 starts the two servers, which are running already.
    steps = TUTORIAL[TUTORIAL.index("\n## 2.") : TUTORIAL.index(f"\n## {TABLE}")]
    save_listings(steps, tmp_path)
    quicker = " ".join(re.search(r"Add `([^`]+)` to `embed`", steps)[1].split())
    script = "".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL))
    script = script.replace("certmark embed", f"certmark embed {quicker}")

    said = servers.shell(script, tmp_path, url=embedded.url, api_key=embedded.key)

    assert holder(registry, "classifier") == "1"
    assert "the copy made for 'Acme'" in " ".join(said.split())
    assert "(old_weights)" in said
    assert not (tmp_path / "marked" / "model.pt2").exists()
    assert int(re.search(r"from (\d+) draws", said)[1]) < 1000
    assert "Watermark detected" in said.split("evidence.zip: genuine")[1]


def test_the_tabular_path_certifies_what_onnx_runtime_confirms(embedded, tmp_path):
    save_listings(TUTORIAL.split(f"\n## {TABLE}")[1].split("\n## ")[0], tmp_path)
    [script] = manual.blocks("tutorial.md", TABLE)

    said = servers.shell(script, tmp_path, url=embedded.url, api_key=embedded.key)

    assert re.findall(r"\d[\d.]*", script) == ["0.05"]
    assert "at most 0.05 standard deviations" in " ".join(said.split("genuine")[1].split())
    signed = read_unverified((tmp_path / "cancer.json").read_bytes()).predicate
    table = np.loadtxt(tmp_path / "test.csv", delimiter=",", skiprows=1)
    x, y = table[:, :-1], table[:, -1]
    assert signed["widths"] == pytest.approx(0.05 * x.std(0), rel=1e-5)  # It is stored as float32.
    session, rng = onnxruntime.InferenceSession(tmp_path / "cancer.onnx"), np.random.default_rng(0)
    corners = x + rng.choice((-1, 1), (200, *x.shape)) * signed["widths"]
    labels = session.run(None, {"X": corners.reshape(-1, 30).astype("f")})[0].reshape(200, -1)
    assert 0.85 < signed["certified_accuracy"] <= (labels == y).all(0).mean()


def test_the_hugging_face_path_on_a_tiny_bert(embedded, registry, tmp_path):
    save_listings(TUTORIAL.split(f"\n## {HUB}")[1], tmp_path)
    hub_folders.text_folder(tmp_path / "model")
    (tmp_path / "download.py").write_text("")
    hub_folders.write_reviews(tmp_path / "train.csv", 400)
    texts, labels = hub_folders.reviews(100, seed=1)
    hub_folders.write_reviews(tmp_path / "test.csv", 100, seed=1)
    script = "".join(manual.blocks("tutorial.md", HUB))

    said = servers.shell(script, tmp_path, url=embedded.url, api_key=embedded.key)

    assert holder(registry, "sentiment") == "1"
    assert "Watermark detected" in said
    signed = read_unverified((tmp_path / "certificates/check-1.json").read_bytes()).predicate
    assert signed["ownership_radius"] > 0.001
    assert signed["model"]["read_as"]["departures"] == []
    assert signed["model"]["read_as"]["compared_with"][0].startswith("transformers")
    assert "settings_not_fixed" not in said
    hub_folders.edit(tmp_path / "copy" / "config.json", layer_norm_eps=1e-11)
    (tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    again = """certmark verify-ownership copy --triggers words --out other.zip > /dev/null
        certmark check-claim other.zip --public-key key.pem"""
    checked = servers.shell(again, tmp_path, url=embedded.url, api_key=embedded.key)
    assert "before the secret, in config.json" in " ".join(checked.split())
    triggers = next(embedded.client.datasets(name="words")).id
    for folder in ("marked", "copy"):
        model = embedded.client.upload_model(tmp_path / folder).id
        about = {"model": model, "triggers": triggers, "noise_std": 0.001, "samples": 10}
        warned = {each.code for each in embedded.client.certify_watermark(**about).result.warnings}
        assert ("settings_not_fixed" in warned) == (folder == "copy")
    # The thief's own library, sent the triggers as text, gives the secret labels.
    with zipfile.ZipFile(tmp_path / "secret" / "inputs.zip") as archive:
        sent = [
            row["text"] for row in csv.DictReader(archive.read("inputs.csv").decode().split("\n"))
        ]
    answers = hub_folders.library_logits(tmp_path / "copy", sent + texts).argmax(1).numpy()
    secret = np.load(tmp_path / "secret" / "triggers.npz")["y"]
    assert (answers[: len(sent)] == secret).sum() >= signed["threshold"]
    assert (answers[len(sent) :] == labels).mean() > 0.9
