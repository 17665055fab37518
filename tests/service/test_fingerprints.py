"""A fingerprint's whole life, through a real server and the command line."""

import base64
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from certmark import CheckError, ModelOptions, Policy, ServiceError, check_certificate, check_trace
from certmark_core.certificates.envelope import read_public_keys
from certmark_core.claims.fingerprint.commitment import open_file
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.fingerprint import Fingerprint
from support import servers
from support.hub_folders import image_folder
from support.model_files import mlp
from support.versions import holder

ODD_NAME = """<b>O'Neil & "Sons"</b> [red] =1+1; $(id) {{7*7}}"""
POLICY = '[[check]]\nkind = "certify_fingerprint"\nrequire = { relative_radius = 0.1 }\n'


def run(server, folder, line, *more, status=0):
    done = server.command(*line.split(), *more, cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def made(server, tmp_path_factory):
    """Two recipients' copies of `original.safetensors`, and a leak of the first."""
    folder = tmp_path_factory.mktemp("fingerprints")
    save_file(mlp(100, 100, 10).state_dict(), folder / "original.safetensors")
    results = {}
    for out, name in (("one", ODD_NAME), ("two", "Bystander")):
        line = f"fingerprint original.safetensors --strength 0.3 --out {out} --json --recipient"
        results[out] = json.loads(server.command(*line.split(), name, cwd=folder).stdout)["result"]
    copy = load_file(folder / "one" / "original.safetensors")
    torch.save(
        {n: (t + 0.01 * torch.randn_like(t)).half() for n, t in copy.items()}, folder / "leak.pt"
    )
    (folder / "key.pem").write_bytes(server.client.public_keys())
    (folder / "policy.toml").write_text(POLICY)
    return SimpleNamespace(folder=folder, **results)


@pytest.fixture(scope="module")
def evidence(server, made):
    said = run(server, made.folder, "trace leak.pt --original original.safetensors --out .")
    assert repr(ODD_NAME) in " ".join(said.split())
    return made.folder / "evidence.zip"


def test_evidence_holds_offline_and_opens_only_the_named_fingerprint(server, made, evidence):
    line = "check-claim evidence.zip --public-key key.pem"
    assert "service's word" in run(server, made.folder, line)
    assert "enough by themselves" in run(server, made.folder, f"{line} --model leak.pt")
    assert "another suspect" in run(
        server, made.folder, f"{line} --model original.safetensors", status=1
    )
    assert "NOT ESTABLISHED" in run(server, made.folder, f"{line} --significance 1e-300", status=1)

    with zipfile.ZipFile(evidence) as archive:
        signed = base64.b64decode(json.loads(archive.read("evidence.json"))["payload"])
        content = (archive.read("fingerprints.json") + signed).decode()
    named, other = (
        server.client.export_fingerprint(r["fingerprint"]) for r in (made.one, made.two)
    )
    assert named.secret in content
    assert not any(word in content for word in (other.secret, "Bystander", made.two["fingerprint"]))


def test_evidence_with_another_secret_is_refused(server, made, evidence, tmp_path):
    other = server.client.export_fingerprint(made.two["fingerprint"]).model_dump(
        exclude={"envelope"}
    )
    with zipfile.ZipFile(evidence) as old, zipfile.ZipFile(tmp_path / "e.zip", "w") as new:
        new.writestr("evidence.json", old.read("evidence.json"))
        new.writestr("fingerprints.json", json.dumps({made.one["fingerprint"]: other}))
    with pytest.raises(CheckError, match="not the committed"):
        check_trace(tmp_path / "e.zip", server.client.public_keys())


def test_evidence_made_by_swapping_a_suspects_file_names_does_not_hold_for_its_true_files(
    embedded, tmp_path
):
    """The claimant could pick the swap by the key. One that turns a score on shows the hole."""
    client, rng = embedded.client, np.random.default_rng(0)

    def export(folder, weights):
        tensors = [onnx.numpy_helper.from_array(each, name) for name, each in weights.items()]
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
        (tmp_path / folder).mkdir()
        path = tmp_path / folder / "m.onnx"
        onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False)
        return path

    weights = {name: rng.normal(size=(40, 40)) for name in "ab"}
    original = client.upload_tensors(export("original", weights)).id
    copy = client.model(client.fingerprint(model=original, recipient="A", strength=1).result.model)
    a, b = (np.fromfile(client.download(copy, tmp_path / n, file=n)).reshape(40, 40) for n in "ab")
    shown, true = export("shown", {"a": a, "b": b}), export("true", {"a": b, "b": a})
    job = client.trace(model=client.upload_tensors(shown).id, original=original)
    evidence = client.download_output(job.id, "evidence.zip", tmp_path / "evidence.zip")

    assert check_trace(evidence, client.public_keys(), shown).named
    with pytest.raises(CheckError, match="other names"):
        check_trace(evidence, client.public_keys(), true)


def test_an_innocent_suspect_exits_with_one(server, made):
    line = "trace original.safetensors --original original.safetensors"
    assert "Not detected" in run(server, made.folder, line, status=1)


def test_a_gate_with_a_pipelines_key_passes_only_issued_copies_and_learns_no_score(server, made):
    pipeline = {"url": server.url, "api_key": server.new_key("pipeline"), "cwd": made.folder}
    for model, status in (
        ("leak.pt", 1),
        ("original.safetensors", 1),
        ("one/original.safetensors", 0),
    ):
        assert servers.command("gate", "policy.toml", model, **pipeline).returncode == status
        saved = made.folder / "certificates" / "check-1.json"
        predicate = check_certificate(
            saved.read_bytes(), server.client.public_keys()
        ).statement.predicate
        assert (predicate["score"] is None) == bool(status)
        assert "Neil" not in json.dumps(predicate) + saved.with_suffix(".report.html").read_text()
        line = f"check {saved} --policy policy.toml --public-key key.pem --model {model}"
        run(server, made.folder, line, status=status)

    named = "certify-fingerprint", "leak.pt", "--fingerprint", made.one["fingerprint"], "--json"
    assert json.loads(servers.command(*named, **pipeline).stdout)["result"]["score"] is None
    assert json.loads(server.command(*named, cwd=made.folder).stdout)["result"]["score"] > 20
    for line in ("trace leak.pt --original original.safetensors", "list fingerprints"):
        assert "pipeline's key cannot" in servers.command(*line.split(), **pipeline).stderr


def test_a_policy_can_pin_the_fingerprint_and_must_name_chosen_parameters(server, made, tmp_path):
    def gate(line, model):
        (tmp_path / "policy.toml").write_text(POLICY + line)
        return Policy.load(tmp_path / "policy.toml").gate(model, server.client)

    pinned = f'fingerprint = "{made.one["fingerprint"]}"'
    copies = [made.folder / out / "original.safetensors" for out in ("one", "two")]
    assert [gate(pinned, copy).passed for copy in copies] == [True, False]
    others = [gate("", copies[1]).outcomes[0].envelope]
    (tmp_path / "policy.toml").write_text(POLICY + pinned)
    assert not Policy.load(tmp_path / "policy.toml").check(
        others, server.client.public_keys(), copies[1]
    )

    line = f"fingerprint {made.folder}/original.safetensors --strength 0.3 --recipient x --out part"
    run(server, tmp_path, line, "--parameters", "0.*")
    part = tmp_path / "part" / "original.safetensors"
    assert "only some of the weights" in gate("", part).outcomes[0].objections[0]
    assert gate('parameters = ["0.*"]', part).passed

    save_file(
        load_file(copies[0]) | {"real": torch.randn(100, 100)}, tmp_path / "decoy.safetensors"
    )
    assert (
        "10,000 more unmarked" in gate("", tmp_path / "decoy.safetensors").outcomes[0].objections[0]
    )


@pytest.mark.parametrize("field", ["radius", "relative_radius", "score", "threshold", "serial"])
def test_the_checker_works_each_figure_out_again(server, made, field):
    job = server.client.certify_fingerprint(model=made.one["model"])
    predicate = server.client.certificate(job.certificate).predicate
    with pytest.raises(CheckError, match="does not follow"):
        CERTIFICATES[job.kind].recheck(predicate | {field: predicate[field] * 2})


def test_no_secret_is_in_a_list_a_job_or_a_certificate(server, made, evidence):
    exported = server.client.export_fingerprint(made.one["fingerprint"])
    server.client.certify_fingerprint(model=made.one["model"])
    for collection in ("fingerprints", "jobs", "certificates", "models"):
        text = server.http.get(f"/v1/{collection}").text
        assert made.one["model" if collection == "models" else "fingerprint"] in text
        assert exported.secret not in text
        assert exported.salt not in text


def test_the_original_is_not_deleted_by_mistake_and_no_serial_number_is_given_twice(server, made):
    client = server.client
    original = client.upload_tensors(made.folder / "original.safetensors")
    with pytest.raises(ServiceError, match="Tracing the copy"):
        client.delete(original)
    spec = Fingerprint(model=original.id, recipient="racing", strength=0.3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.cancel(client.submit(spec).id), range(4)))
    first, again = (client.submit(spec, idempotency_key="once") for _ in range(2))
    serials = sorted(each.serial for each in client.fingerprints())
    assert (first.id, serials) == (again.id, list(range(1, len(serials) + 1)))
    assert client.wait(first.id).result["serial"] == len(serials)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["again.npz", "again.jsonl", "again.jsonl/"])
def test_probes_may_come_back_under_no_name_that_picks_another_reader(embedded, tmp_path, name):
    client, probes, seed = embedded.client, tmp_path / "probes.npz", len(name)
    save_file(mlp(100, 100, 10, seed=seed).state_dict(), file := tmp_path / "m.safetensors")
    np.savez(probes, x=np.random.default_rng(seed).random((64, 100), "f"), y=np.arange(64) % 10)
    original = client.upload_model(file, ModelOptions(architecture="mlp")).id
    first = client.upload_dataset(probes)
    copy = client.fingerprint(model=original, recipient="A", probes=first.id, strength=0.3).result
    client.delete(first, force=True)

    again = embedded.http.post("/v1/datasets", files={"file": (name, probes.read_bytes())}).json()
    servers.until(lambda: client.dataset(again["id"]).status == "ready")

    [match] = client.trace(model=copy.model, original=original).result.matches
    assert ("answers" in match.scores) == name.endswith(".npz")


@pytest.mark.slow
def test_a_fingerprint_moves_to_an_installation_that_trusts_its_signer(server, made, tmp_path):
    folder, exported = made.folder, tmp_path / "fingerprint.json"
    run(server, folder, f"export-fingerprint {made.one['fingerprint']} --out {exported}")
    assert exported.stat().st_mode & 0o777 == 0o600
    with (
        (tmp_path / "log").open("w") as log,
        servers.serving(data=tmp_path / "data", log=log, log_level="debug") as other,
    ):
        run(other, folder, "fingerprint original.safetensors --strength 0.3 --recipient Local")
        gate = "gate policy.toml one/original.safetensors"
        run(other, folder, gate, status=1)
        assert "trust add" in run(other, folder, f"import-fingerprint {exported}", status=2)
        other.operate("trust", "add", folder / "key.pem")
        for _ in range(2):
            assert made.one["fingerprint"] in (
                said := run(other, folder, f"import-fingerprint {exported}")
            )
        assert "Certify its copy again" in said
        run(other, folder, gate)
        assert {f.recipient: f.serial for f in other.client.fingerprints()} == {
            "Local": 1,
            ODD_NAME: 2,
        }

        run(other, folder, f"trace leak.pt --original original.safetensors --out {tmp_path}")
        found = check_trace(
            tmp_path / "evidence.zip", other.client.public_keys(), folder / "leak.pt"
        )
        assert [(each.recipient, each.serial) for each in found.named] == [(ODD_NAME, 2)]
        secrets = [
            other.client.export_fingerprint(f.id).secret for f in other.client.fingerprints()
        ]

        other.operate("trust", "remove", found.named[0].imported_from)
        said = run(other, folder, "trace leak.pt --original original.safetensors", status=1)
        assert "(untrusted_commitment)" in said
        again = "fingerprint one/original.safetensors --recipient Next"
        assert "already carries" in run(other, folder, again, status=2)
        assert {each.status for each in other.client.fingerprints()} > {"issued", "untrusted"}

        # What it drew itself outlasts its key, and moves on under the next one.
        other.operate(
            "signing-keys", "revoke", other.http.get("/v1/signing-keys").json()["keys"][0]["id"]
        )
        local = next(each for each in other.client.fingerprints() if each.status == "issued")
        keys = read_public_keys(other.client.public_keys())
        assert open_file(other.client.export_fingerprint(local.id), keys).recipient == "Local"
    assert not any(secret in (tmp_path / "log").read_text() for secret in secrets)


@pytest.mark.slow
def test_a_registry_promotes_the_copy_and_not_the_original(embedded, registry, tmp_path):
    import mlflow

    example = torch.zeros(2, 100)
    torch.export.save(torch.export.export(mlp(100, 100, 10).eval(), (example,)), tmp_path / "m.pt2")
    run(embedded, tmp_path, "fingerprint m.pt2 --strength 0.3 --recipient Staging --out copy")
    (tmp_path / "policy.toml").write_text(POLICY + '[mlflow]\nalias = "certified"')
    for number, (file, alias) in enumerate((("m.pt2", None), ("copy/m.pt2", "2")), 1):
        (module := mlp(100, 100, 10)).load_state_dict(torch.export.load(tmp_path / file).state_dict)
        names = {"name": "model", "registered_model_name": "fingerprinted"}
        mlflow.pytorch.log_model(
            module, input_example=example.numpy(), pip_requirements=[], **names
        )
        run(
            embedded,
            tmp_path,
            f"gate policy.toml models:/fingerprinted/{number}",
            status=int(not alias),
        )
        assert holder(registry, "fingerprinted") == alias


@pytest.mark.slow
def test_a_hugging_face_folder_comes_back_ready_for_from_pretrained(embedded, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_head=2, n_embd=64, vocab_size=500, n_positions=32)
    (original := GPT2LMHeadModel(config).eval()).save_pretrained(
        tmp_path / "gpt", max_shard_size="200KB"
    )
    (tmp_path / "gpt" / "1_Pooling").mkdir()
    (tmp_path / "gpt" / "1_Pooling" / "config.json").write_text("{}")
    shipped = {path.name for path in (tmp_path / "gpt").iterdir()}
    torch.save(original.state_dict(), tmp_path / "gpt" / "pytorch_model.bin")

    assert "pytorch_model.bin" in run(
        embedded, tmp_path, "fingerprint gpt --recipient A --out copy"
    )

    assert {path.name for path in (tmp_path / "copy").iterdir()} == shipped
    copy, tokens = GPT2LMHeadModel.from_pretrained(tmp_path / "copy"), torch.arange(20)[None]
    moved = copy(tokens).logits - original(tokens).logits
    assert 0 < moved.norm() < 0.2 * original(tokens).logits.norm()
    run(embedded, tmp_path, "certify-fingerprint copy --require-relative-radius 0.02 --out c.json")
    (tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    run(embedded, tmp_path, "check c.json --public-key key.pem --model copy")
    torch.save(original.state_dict(), tmp_path / "copy" / "pytorch_model.bin")
    said = run(embedded, tmp_path, "check c.json --public-key key.pem --model copy", status=1)
    assert "pytorch_model.bin" in said
    # The bare body saves the same weights under shorter names.
    copy.transformer.half().save_pretrained(tmp_path / "leak")
    assert "aligned" in run(embedded, tmp_path, "trace leak --original gpt")
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 4), np.float32), y=[0, 1])
    assert "not classify" in run(embedded, tmp_path, "inspect gpt data.npz", status=2)


@pytest.mark.slow
def test_a_folders_key_counts_for_a_policy_as_it_does_for_the_mark(embedded, tmp_path):
    client, part = embedded.client, ModelOptions(checkpoint_key="vit.encoder")
    image_folder(tmp_path / "vit", "vit")
    original = client.upload_model(tmp_path / "vit", part).id
    copy = client.model(
        client.fingerprint(model=original, recipient="A", strength=0.5).result.model
    )
    (folder := tmp_path / "copy").mkdir()
    for file in copy.files:
        client.download(copy, folder / file.name, file=file.name)
    job = client.certify_fingerprint(model=copy.id, require={"relative_radius": 0.1})

    def passes(options):
        (tmp_path / "policy.toml").write_text(options + POLICY)
        policy = Policy.load(tmp_path / "policy.toml")
        return bool(policy.check([client.envelope(job.certificate)], client.public_keys(), folder))

    assert passes('[model]\ncheckpoint_key = "vit.encoder"\n')
    assert not passes("")
