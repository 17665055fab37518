"""A file that a job made is recognised when it comes back, and each made model has a name."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from certmark import ModelOptions
from certmark.errors import JobFailedError, UploadRejectedError
from support import gating, servers

# With these, an input of 0.6 or 0.4 becomes the 1 or 0 that `gating.recogniser` knows.
AS_MADE = {"architecture": "mlp", "mean": (0.4,), "std": (0.2,), "input_range": (0.25, 0.75)}
BARE = ModelOptions(architecture="mlp")
PASSING = {"noise_std": 0.001, "samples": 100, "require": {"accuracy": 1, "radius": 1e-4}}
POLICY = """
[model]
architecture = "mlp"
{options}
[[check]]
kind = "certify_watermark"
triggers = "triggers.npz"
allow_uploaded_labels = true
noise_std = 0.001
samples = 100
require = {{ accuracy = 1, radius = 1e-4 }}
"""


def make(client, folder, **options):
    """Quantising keeps the recogniser's answers, and gives the same bytes each time."""
    x = np.random.default_rng(0).integers(0, 2, (20, gating.FEATURES))
    y = np.arange(20) % gating.CLASSES
    np.savez(folder / "triggers.npz", x=(0.4 + 0.2 * x).astype("f"), y=y)
    tensors = gating.recogniser(x, y)
    tensors["fc1.weight"] *= np.random.default_rng(1).uniform(0.99, 1, x.shape).astype("f")
    save_file(tensors, original := folder / "my net, v2.safetensors")
    triggers = client.upload_dataset(folder / "triggers.npz").id
    source = client.upload_model(original, ModelOptions(**AS_MADE | options)).id
    job = client.attack(model=source, triggers=triggers, attack="quantize", bits=[8])
    model = client.model(job.result.model)
    file = client.download(model, folder / "back.safetensors")
    return SimpleNamespace(model=model, file=file, triggers=triggers, job=job, folder=folder)


@pytest.fixture(scope="module")
def made(embedded, tmp_path_factory):
    return make(embedded.client, tmp_path_factory.mktemp("made"))


@pytest.fixture
def project(server):
    with server.new_project() as fresh:
        yield fresh


def test_a_made_model_has_a_name_that_commands_take_and_its_file_keeps_its_own(embedded, made):
    again = make(embedded.client, made.folder)

    assert made.model.name == f"my-net-v2-quantize-{made.job.id[-6:]}" != again.model.name
    assert [file.name for file in made.model.files] == ["my net, v2.safetensors"]
    done = embedded.command("inspect", made.model.name, made.folder / "triggers.npz")
    assert "20 of 20" in done.stdout


def test_weights_sent_with_no_options_are_read_as_made_and_stored_once(embedded, made, tmp_path):
    client = embedded.client
    first = client.upload_model(made.file)
    over_http = embedded.http.post(
        "/v1/models", files={"file": (made.file.name, made.file.read_bytes())}
    )

    assert (first.options, first.warnings) == (ModelOptions(**AS_MADE), ())
    assert over_http.json()["id"] == first.id
    result = client.certify_watermark(model=first.id, triggers=made.triggers, **PASSING).result
    assert result.verdict == "pass"
    own_name = client.download(made.model, tmp_path / made.model.files[0].name)
    assert client.upload_model(own_name).id == made.model.id


def test_an_option_that_is_given_wins_and_the_difference_is_named(embedded, made):
    model = embedded.client.upload_model(made.file, ModelOptions(mean=(0.45,)))

    assert model.options == ModelOptions(**AS_MADE | {"mean": (0.45,)})
    assert "which is read with `mean` 0.4. " in model.warnings[0].message


def test_a_fail_for_want_of_the_normalisation_is_not_signed(embedded, made):
    client = embedded.client
    model, before = client.upload_model(made.file, BARE), len(list(client.certificates()))
    assert (model.options, model.warnings[0].code) == (BARE, "other_reading")

    with pytest.raises(JobFailedError, match=r"`mean` 0\.4 and `std` 0\.2") as refused:
        client.certify_watermark(model=model.id, triggers=made.triggers, **PASSING)

    assert (refused.value.code, len(list(client.certificates()))) == ("options_left_out", before)
    name = re.search("made this file as `(.*?)`", str(refused.value))[1]
    assert next(client.models(name=name)).options == ModelOptions(**AS_MADE)
    inspected = client.inspect(model=model.id, dataset=made.triggers).result
    assert inspected.warnings[0].code == "other_reading"


def test_another_reading_on_purpose_gets_its_signed_fail(embedded, made):
    client = embedded.client
    model = client.upload_model(made.file, ModelOptions(architecture="mlp", mean=(0,), std=(1,)))
    job = client.certify_watermark(model=model.id, triggers=made.triggers, **PASSING)

    signed = client.certificate(job.certificate).predicate
    assert (signed["verdict"], signed["model"]["read_as"]["mean"]) == ("fail", [0])
    assert signed["warnings"][0]["code"] == "other_reading"


def test_spelling_out_a_default_is_no_other_reading(embedded, made):
    spelt = ModelOptions(**AS_MADE, activation="relu", input_shape=(1, 8, 8))
    assert embedded.client.upload_model(made.file, spelt).warnings == ()
    assert embedded.client.upload_tensors(made.file).warnings == ()


def test_a_refusal_names_the_options(embedded, made):
    with pytest.raises(UploadRejectedError, match="is read with `architecture` mlp and `mean`"):
        embedded.client.upload_model(made.file, ModelOptions(architecture="cnn"))


@pytest.mark.parametrize(
    ("options", "status"), [("", 1), ("mean = [0.4]\nstd = [0.2]\ninput_range = [0.25, 0.75]", 0)]
)
def test_a_pipelines_gate_judges_the_reading_that_its_policy_states(
    made, as_pipeline, options, status
):
    (made.folder / "policy.toml").write_text(POLICY.format(options=options))
    done = servers.command("gate", "policy.toml", made.file, cwd=made.folder, **as_pipeline)

    assert done.returncode == status, done.stderr
    assert ("`mean` 0.4 and `std` 0.2" in done.stdout) == (status == 1)


def test_a_gate_passes_no_reading_that_its_policy_does_not_state(made, as_pipeline):
    policy = POLICY.format(options="").replace('architecture = "mlp"', "")
    (made.folder / "policy.toml").write_text(policy)
    done = servers.command("gate", "policy.toml", made.file, cwd=made.folder, **as_pipeline)

    assert (done.returncode, "the policy's is left out" in done.stderr) == (2, True)


def test_another_project_learns_nothing(embedded, made):
    with embedded.new_project() as other:
        with pytest.raises(UploadRejectedError) as refused:
            other.client.upload_model(made.file)
        assert other.client.upload_model(made.file, BARE).warnings == ()
    assert (refused.value.code, "made this" in str(refused.value)) == ("architecture_needed", False)


def test_of_several_readings_none_is_guessed_and_a_deleted_one_is_forgotten(project, tmp_path):
    client = project.client
    first, second = make(client, tmp_path), make(client, tmp_path, mean=(0.41,))
    assert first.model.sha256 == second.model.sha256

    with pytest.raises(UploadRejectedError, match=f"{second.model.name}.*{first.model.name}"):
        client.upload_model(first.file)
    assert client.upload_model(first.file, ModelOptions(mean=(0.41,))).warnings == ()

    client.delete(first.model)
    assert client.upload_model(first.file).options == second.model.options
    client.delete(second.model)
    # The users' own uploads of these bytes remain, and are nothing to go by.
    with pytest.raises(UploadRejectedError) as refused:
        client.upload_model(first.file)
    assert refused.value.code == "architecture_needed"
