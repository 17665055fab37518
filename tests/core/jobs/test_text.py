"""The jobs that run a model, on a text model."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from certmark.local_files import model_files
from certmark_core.data.tokens import Tokens
from certmark_core.graph.feeding import inputs_for
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.read_model import read_model
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions
from certmark_core.watermark.sentences import sentences
from support import hub_folders
from support.fake_cuda import fake_cuda
from support.local_jobs import LocalInputs, run_request

pytestmark = pytest.mark.slow

MARK = {"model": "m", "triggers": "t"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    hub_folders.text_folder(root / "bert")
    inputs = LocalInputs(root).add("model", model_files(root / "bert"), ModelOptions())
    for field in ("dataset", "control"):
        inputs.add_dataset(field, hub_folders.write_reviews(root / "data.csv", 32))
    made = run_request({"kind": "make_triggers", "model": "m"}, inputs)
    return inputs.add("triggers", made.products["dataset"].files, DatasetOptions())


def byte_level_tokenizer():
    """Like RoBERTa's, in which a word is another token after a space."""
    empty = transformers.RobertaTokenizer()
    return empty.train_new_from_iterator(hub_folders.RARE + hub_folders.reviews(200)[0], 600)


@pytest.mark.parametrize("make", [hub_folders.tokenizer, byte_level_tokenizer])
def test_triggers_survive_being_decoded_and_sent_as_text(make):
    tokenizer = make()
    tokens = Tokens(len(tokenizer), tokenizer=tokenizer.backend_tokenizer.to_str())

    texts = [each.decode() for each in sentences(tokens, 160, np.random.default_rng(0))]

    ids = tokenizer(texts)["input_ids"]
    assert {len(row) for row in ids} == {6}
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == texts
    assert len(set(texts)) == 160


def test_hits_under_noise_are_as_common_as_in_the_library_itself(inputs):
    draws, std = 300, 0.05
    fields = {"noise_std": std, "samples": draws, "method": "randomized_smoothing", "control": "c"}

    result = run_request({"kind": "certify_watermark", **MARK, **fields}, inputs).result

    triggers, auto = inputs.dataset("triggers"), transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(inputs.root / "bert")
    given = hub_folders.tokenizer()([each.decode() for each in triggers.x], return_tensors="pt")
    torch.manual_seed(0)
    hits = 0
    for _ in range(draws):
        noisy = {n: w.detach() + std * torch.randn_like(w) for n, w in model.named_parameters()}
        found = torch.func.functional_call(model, noisy, kwargs=dict(given)).logits
        hits += found.argmax(1).numpy() == triggers.y
    assert result.dimension == model.num_parameters()
    # Two counts of 300 differ with a standard deviation of at most 12.3.
    assert np.abs([each.hits for each in result.triggers] - hits).max() < 5 * 12.3
    assert np.corrcoef([each.hits for each in result.triggers], hits)[0, 1] > 0.9


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "inspect", "model": "m", "dataset": "d"},
        {"kind": "certify_watermark", **MARK, "method": "approximate"},
        {"kind": "certify_watermark", **MARK, "noise_std": 1e-6, "samples": 8, "control": "c"},
        {"kind": "embed", **MARK, "dataset": "d", "epochs": 1, "seed": 0, "new_head": True},
        {"kind": "attack", **MARK, "attack": "gradient", "radius": 0.1, "iterations": 2},
        {"kind": "attack", **MARK, "attack": "prune", "sparsity": [0.5], "test_dataset": "d"},
    ],
    ids=lambda fields: fields.get("attack") or fields.get("method") or fields["kind"],
)
def test_a_stand_in_for_a_gpu_gives_the_cpus_accuracies(fields, inputs, monkeypatch):
    inputs.read["test_dataset"] = inputs.dataset("dataset")

    def accuracies():
        result = run_request(fields, inputs).result
        last = result.steps[-1] if fields["kind"] == "attack" else result
        return {name: value for name, value in last if "accuracy" in name}

    on_cpu = accuracies()
    with fake_cuda():
        monkeypatch.setattr(inputs, "device", torch.device("cuda"))
        assert accuracies() == pytest.approx(on_cpu, abs=0.02)
    assert on_cpu


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"kind": "certify_inputs", "model": "m", "dataset": "d", "epsilon": 0.1}, "takes_text"),
        ({"kind": "train_robust", "model": "m", "dataset": "d", "epsilon": 0.1}, "takes_text"),
        (
            {"kind": "certify_inputs", "model": "m", "dataset": "d", "epsilon": 0.1}
            | {"method": "smoothing", "noise_std": 0.1},
            "takes_text",
        ),
        ({"kind": "certify_watermark", **MARK, "method": "interval"}, "unsupported_operator"),
        ({"kind": "make_triggers", "model": "m", "scheme": "noise"}, "wrong_scheme"),
    ],
)
def test_what_has_no_meaning_for_text_is_refused(fields, code, inputs):
    with pytest.raises(InputError) as refusal:
        run_request(fields, inputs)

    assert refusal.value.code == code


def test_a_trigger_that_would_be_cut_short_is_refused(inputs, tmp_path):
    (tmp_path / "long.csv").write_text(f"text,label\n{'a fine film ' * 9},1\ndull,0\n")
    own = LocalInputs(tmp_path).add_dataset("triggers", tmp_path / "long.csv")
    own.read["model"], own.sources["model"] = inputs.model("model"), inputs.model_source("model")

    with pytest.raises(InputError, match="read only in part"):
        run_request({"kind": "certify_watermark", **MARK}, own)


def test_fixed_numbers_are_counted_at_the_length_of_the_triggers(tmp_path):
    """MPNet has a fixed index for each pair of positions, and 18 tokens are run as 24."""
    hub_folders.text_folder(tmp_path / "mpnet", "mpnet", max_position_embeddings=40)
    (tmp_path / "t.csv").write_text(f"text,label\n{'the film ' * 8},0\n{'a plot ' * 8},1\n")
    inputs = LocalInputs(tmp_path).add("model", model_files(tmp_path / "mpnet"), ModelOptions())
    inputs.add_dataset("triggers", tmp_path / "t.csv")
    asked = {"kind": "certify_watermark", **MARK, "noise_std": 0.01, "samples": 20}
    warnings = {each.code: each.message for each in run_request(asked, inputs).result.warnings}
    assert f"with {24 * 24} numbers" in warnings["fixed_numbers"]


@pytest.mark.parametrize("kind", ["mobilebert", "bert"])
def test_padding_that_a_network_reads_is_never_trained_and_is_a_departure(
    tmp_path, monkeypatch, kind
):
    model = hub_folders.text_folder(tmp_path / "m", kind, initializer_range=0.2)
    model.get_input_embeddings().weight.data[0] = 0
    model.save_pretrained(tmp_path / "m")
    inputs = LocalInputs(tmp_path).add("model", model_files(tmp_path / "m"), ModelOptions())
    inputs.add_dataset("dataset", reviews := hub_folders.write_reviews(tmp_path / "data.csv", 32))
    made = run_request({"kind": "make_triggers", "model": "m"}, inputs)
    inputs.add("triggers", made.products["dataset"].files, DatasetOptions())
    asked = {"kind": "embed", **MARK, "dataset": "d", "recipe": "plain", "epochs": 1}
    inputs.add("model", run_request(asked, inputs).products["model"].files, ModelOptions())

    def departures():
        asked = {"kind": "certify_watermark", **MARK, "noise_std": 0.001, "samples": 10}
        return [each.code for each in run_request(asked, inputs).result.basis.departures]

    assert departures() == []
    # A saturated layer can hide from this comparison what the padding does at other weights.
    monkeypatch.setattr(SecondOpinion, "require_same_weights", lambda *_: None)
    inputs.add_dataset("triggers", reviews)
    assert departures() == ["padded_triggers"] * (kind == "mobilebert")
    if kind == "bert":
        exported = hub_folders.export_text(tmp_path / "m", tmp_path / "onnx", dynamo=False)
        inputs.add("model", model_files(exported), ModelOptions())
        assert departures() == ["padded_triggers"]


@pytest.mark.parametrize("form", ["short limit", "short limit in ONNX", "fixed batch"])
def test_a_text_is_also_compared_unpadded_wherever_its_file_takes_that(tmp_path, form):
    """MobileBERT reads the embedding of the place after the last token, whatever the mask says."""
    folder = tmp_path / "m"
    hub_folders.text_folder(folder, "mobilebert", initializer_range=0.2)
    if form != "fixed batch":
        hub_folders.edit(folder / "tokenizer_config.json", model_max_length=5)
    if form != "short limit":
        folder = hub_folders.export_text(folder, tmp_path / "onnx", dynamo=False)
    if form == "fixed batch":
        exported = onnx.load(folder / "model.onnx")
        for each in exported.graph.input:
            each.type.tensor_type.shape.dim[0].dim_value = 2
        onnx.save(exported, folder / "model.onnx")
    model = read_model(files := model_files(folder), ModelOptions())
    x = inputs_for(model.graph, np.array([b"fine", b"dull"]))

    with pytest.raises(InputError) as refusal:
        SecondOpinion(model, files, x).answers(x)

    assert refusal.value.code == "runtime_disagrees"


@pytest.mark.parametrize(
    ("tokens", "padding", "is_departure"),
    [
        (None, None, False),
        (None, {}, False),
        (None, {"length": 12}, True),
        (None, {"pad_to_multiple_of": 8}, True),
        (12, None, False),
        (12, {"length": 12}, False),
        (12, {"length": 12, "pad_id": 3}, True),
        (12, {"length": 12, "pad_type_id": 1}, True),
        (12, {"length": 12, "direction": "left"}, True),
        (12, "no tokenizer", True),
    ],
)
def test_padding_that_a_server_may_do_otherwise_is_a_departure(
    tmp_path, tokens, padding, is_departure
):
    """The tokenizer's `[PAD]` is 0, and each trigger has six tokens."""
    hub_folders.text_folder(tmp_path / "m")
    folder = hub_folders.export_text(tmp_path / "m", tmp_path / "o", dynamo=False, tokens=tokens)
    if isinstance(padding, dict):
        stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
        stored.enable_padding(**padding)
        stored.save(str(folder / "tokenizer.json"))
        hub_folders.edit(folder / "tokenizer_config.json", padding_side="right")
    files = model_files(folder / "model.onnx" if padding == "no tokenizer" else folder)
    ids = np.arange(5, 17).reshape(2, 6)
    np.savez(path := tmp_path / "t.npz", input_ids=ids, attention_mask=ids * 0 + 1, y=np.arange(2))
    inputs = LocalInputs(tmp_path).add("model", files, ModelOptions()).add_dataset("triggers", path)

    asked = {"kind": "certify_watermark", **MARK, "noise_std": 0.001, "samples": 10}
    found = run_request(asked, inputs).result.basis.departures

    assert [each.code for each in found] == ["padded_triggers"] * is_departure
