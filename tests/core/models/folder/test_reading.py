"""Folders are read as their libraries load them, and never by their own code."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file

from certmark.local_files import model_files
from certmark_core.claims.departures import departures_of
from certmark_core.claims.ownership.reading_price import prices
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.hits import scores
from certmark_core.graph.interpreter import logits
from certmark_core.jobs.read_upload import model_reading
from certmark_core.models.fresh import with_new_head
from certmark_core.models.model import Model
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import write_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support import hub_folders, published
from support.hub_folders import edit, image_folder, library_logits, text_folder

slow = pytest.mark.slow
CONVNEXT = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 9}
TEXTS = ["fine", "The film is DULL, cold and very poor!", "a warm story", "unheard-of films"]


def read(folder, **options):
    return read_model(model_files(folder), ModelOptions(**options))


def ours(model, x):
    return scores(model.graph, inputs_for(model.graph, np.array(x)))


def of_texts(model, texts=TEXTS):
    return ours(model, [text.encode() for text in texts])


def pictures(side):
    return np.random.default_rng(0).integers(256, size=(3, side, side, 3), dtype=np.uint8)


def close(got, wanted, share=1e-4):
    torch.testing.assert_close(got, wanted, rtol=0, atol=share * float(wanted.abs().max()))


@pytest.fixture(scope="module")
def saved_bert(tmp_path_factory):
    text_folder(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture
def bert(saved_bert, tmp_path):
    return shutil.copytree(saved_bert, tmp_path / "bert")


def test_every_listed_type_has_a_test():
    from certmark_core.models.folder.networks import IMAGE_TYPES, TEXT_TYPES

    assert {*hub_folders.TEXT_SIZES} == {*TEXT_TYPES}
    assert {*hub_folders.IMAGE_SIZES} == {*IMAGE_TYPES}


@slow
@pytest.mark.parametrize("kind", hub_folders.TEXT_SIZES)
def test_texts_of_mixed_lengths_get_the_logits_that_each_gets_alone(kind, tmp_path):
    text_folder(tmp_path, kind)

    model = read(tmp_path)

    # MobileBERT's untrained logits are small differences of large numbers.
    close(of_texts(model), library_logits(tmp_path, TEXTS), 1e-3 if kind == "mobilebert" else 1e-5)
    assert (model.info.class_names, model.info.takes_text) == (("sour", "sweet"), True)


@slow
@pytest.mark.parametrize(("has_bfloat16", "share"), [(False, 1e-4), (True, 0.03)])
def test_training_gets_the_librarys_gradients_for_wide_layers_and_mixed_lengths(
    has_bfloat16, share, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    network = text_folder(tmp_path, intermediate_size=8192).eval()
    given = hub_folders.tokenizer()(TEXTS, padding=True, return_tensors="pt")
    network(**given).logits.square().sum().backward()
    wanted = {name: weight.grad for name, weight in network.named_parameters()}
    graph = read(tmp_path).graph
    weights = {name: weight.clone().requires_grad_() for name, weight in graph.weights.items()}

    x = inputs_for(graph, np.array([text.encode() for text in TEXTS]))
    logits(graph, x, weights).square().sum().backward()

    assert weights.keys() == wanted.keys()
    close(
        torch.cat([weights[name].grad.flatten() for name in wanted]),
        torch.cat([each.flatten() for each in wanted.values()]),
        share,
    )


@slow
def test_outside_training_a_wide_layer_never_runs_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    text_folder(tmp_path, intermediate_size=8192)
    graph = read(tmp_path).graph
    x = inputs_for(graph, np.array([text.encode() for text in TEXTS]))

    close(logits(graph, x, graph.weights), library_logits(tmp_path, TEXTS), 1e-5)


@slow
@pytest.mark.parametrize("kind", hub_folders.IMAGE_SIZES)
def test_pixels_get_the_logits_of_the_image_processor_and_the_model(kind, tmp_path):
    network, processor = image_folder(tmp_path, kind)
    x = pictures(32)

    with torch.no_grad():
        wanted = network(**processor([*map(Image.fromarray, x)], return_tensors="pt")).logits

    close(ours(read(tmp_path), x), wanted)


@slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_published_image_folder_needs_no_option(name):
    folder, x = snapshot_download(name), pictures(224)[:1]
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    network = transformers.AutoModelForImageClassification.from_pretrained(folder)
    with torch.no_grad():
        wanted = network(**processor([*x], do_resize=False, return_tensors="pt")).logits

    model = read(folder)

    close(ours(model, x), wanted)
    assert model.info.class_names[1].startswith("goldfish")
    assert model.info.weights.keys() <= load_file(f"{folder}/model.safetensors").keys()


@slow
def test_a_published_timm_folder_needs_no_option_and_comes_back_as_one(tmp_path):
    folder, x = snapshot_download("timm/resnet18.a1_in1k"), pictures(224)

    def by_timm(place):
        network = timm.create_model(f"local-dir:{place}", pretrained=True).eval()
        mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
        with torch.no_grad():
            return network(((torch.tensor(x) / 255 - mean) / std).permute(0, 3, 1, 2))

    model = read(folder)
    close(ours(model, x), by_timm(folder))

    new = with_new_head(model.graph, 3, seed=0)
    saved = written(folder, new, tmp_path, ["a", "b", "c"])
    close(by_timm(saved), ours(Model(new, model.info), x))


@slow
def test_the_published_distilbert_needs_no_option():
    folder = published.distilbert()
    texts = [*TEXTS, "Not what I had hoped for. " * 30]

    model = read(folder)

    close(of_texts(model, texts), library_logits(folder, texts))
    assert (model.info.input_shape, model.info.dimension) == ((512,), 66_955_010)


def written(source, graph, scratch, new_classes=None):
    files, _ = write_model(model_files(source), ModelOptions(), graph, scratch, new_classes)
    (scratch / "saved").mkdir()
    for file in files:
        shutil.copyfile(file.path, scratch / "saved" / file.name)
    return scratch / "saved"


@slow
@pytest.mark.parametrize("saved_as", ["shards", "pickle", "half"])
def test_a_trained_model_comes_back_as_a_folder_that_from_pretrained_loads(saved_as, tmp_path):
    network = text_folder(source := tmp_path / "source")
    (source / "model.safetensors").unlink()
    if saved_as == "pickle":
        torch.save(network.state_dict(), source / "pytorch_model.bin")
    else:
        network = network.half() if saved_as == "half" else network
        network.save_pretrained(source, max_shard_size="20kB")
    model = read(source)
    assert ("precision_changed" in [each.code for each in model.info.repairs]) == (
        saved_as == "half"
    )
    new = with_new_head(model.graph, 3, seed=0)

    saved = written(source, new, tmp_path, ["low", "middling", "high"])

    close(library_logits(saved, TEXTS), of_texts(Model(new, model.info)))
    assert transformers.AutoConfig.from_pretrained(saved).id2label[2] == "high"


@slow
def test_a_reading_is_the_same_from_its_cache_and_cuts_long_texts_as_the_tokenizer_does(
    bert, tmp_path
):
    edit(bert / "tokenizer_config.json", truncation_side="left")
    read(bert).save(tmp_path)
    words = ["fine"] * 30 + ["dull", "plot"] * 9

    found = of_texts(Model.load(tmp_path), [" ".join(words), *TEXTS])

    close(found, library_logits(bert, [" ".join(words[30:]), *TEXTS]))


@slow
def test_a_processor_that_does_not_rescale_and_options_that_override_it(tmp_path):
    network, _ = image_folder(tmp_path)
    edit(tmp_path / "preprocessor_config.json", do_rescale=False, image_std=[50, 60, 70])
    processor, x = transformers.AutoImageProcessor.from_pretrained(tmp_path), pictures(32)
    with torch.no_grad():
        wanted = network(**processor([*x], return_tensors="pt")).logits
        raw = network(torch.tensor(x[:, :16, :16]).permute(0, 3, 1, 2) / 255).logits

    close(ours(read(tmp_path), x), wanted)
    close(ours(read(tmp_path, mean="0", std="1", input_shape="3,16,16"), x[:, :16, :16]), raw)


@slow
@pytest.mark.parametrize(
    ("file", "changes", "resizes"),
    [
        (
            "preprocessor",
            {"image_processor_type": "EfficientNetImageProcessor", "include_top": True},
            False,
        ),
        ("processor", {"image_mean": [9, -9, 9]}, False),
        ("preprocessor", {**CONVNEXT, "crop_pct": 0.875}, True),
    ],
)
def test_what_a_processor_really_does_is_taken_or_is_a_departure(file, changes, resizes, tmp_path):
    network, _ = image_folder(tmp_path)
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text()) | changes
    nested = {"image_processor": settings} if file == "processor" else settings
    (tmp_path / f"{file}_config.json").write_text(json.dumps(nested))
    processor, x = transformers.AutoImageProcessor.from_pretrained(tmp_path), pictures(32)
    with torch.no_grad():
        wanted = network(**processor([*x], do_resize=False, return_tensors="pt")).logits

    model = read(tmp_path)

    close(ours(model, x), wanted)
    assert [each.code for each in departures_of(model.info.model_dump())] == resizes * [
        "resized_first"
    ]


@slow
def test_an_early_folder_with_notes_of_its_training_is_read(bert):
    edit(bert / "config.json", architectures=None, seed=12345678, gradient_checkpointing=True)

    close(of_texts(read(bert)), library_logits(bert, TEXTS))


@slow
def test_timm_folders_in_their_other_layouts_and_those_that_timm_would_change(tmp_path):
    network, x = timm.create_model("test_resnet", num_classes=3).eval(), pictures(32)
    with torch.no_grad():
        wanted = network(torch.tensor(x).permute(0, 3, 1, 2) / 255)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    flat = {"architecture": "test_resnet", "num_classes": 3, "input_size": [3, 32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(flat | {"mean": [0] * 3, "std": [1] * 3}))

    close(ours(read(tmp_path), x), wanted)
    nested = {"pretrained_cfg": {}, "num_classes": 9, "model_args": {"num_classes": 3}}
    for change in ({"label_offset": 1}, nested):
        (tmp_path / "config.json").write_text(json.dumps(flat | change))
        with pytest.raises(InputError, match="cut or replace the last layer"):
            read(tmp_path)


def test_a_second_vocabulary_that_the_library_would_prefer_is_refused(bert):
    (bert / "tokenizer.json").unlink()
    for name in ("vocab.txt", "tokenizer.model.txt"):
        (bert / name).write_text("\n".join(hub_folders.WORDS))

    with pytest.raises(InputError, match="taken for its vocabulary"):
        read(bert)


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "sets `auto_map`"),
        ("config.json", {"attn_implementation": "some/kernel"}, "asks for code"),
        ("config.json", {"_attn_implementation_internal": "some/kernel"}, "asks for code"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantised"),
        ("config.json", {"model_type": "jamba"}, "not built from a folder"),
        ("config.json", {"architectures": ["BertForMaskedLM"]}, "does not classify"),
        ("config.json", {"architectures": ["XLNetForSequenceClassification"]}, "different models"),
        ("config.json", {"problem_type": "regression"}, "does not classify"),
        ("config.json", {"num_hidden_layers": 2}, "left at random"),
        ("config.json", {"intermediate_size": 65}, "other shapes"),
        ("config.json", {"num_hidden_layers": 999}, "far larger"),
        ("config.json", {"num_hidden_layers": 10**6}, "the limit is 1,000"),
        ("config.json", {"model_name": "modernbert"}, "sets `model_name`"),
        ("tokenizer_config.json", {"init_inputs": ["words.txt"]}, "files from elsewhere"),
        ("tokenizer.json", {"added_tokens": [{"id": 4 * 10**9}]}, "the limit is"),
        ("tokenizer.json", {"normalizer": {"normalizers": [DOUBLING] * 3}}, "very much longer"),
        ("config.json", {"vocab_size": 2**21}, "far larger"),
        ("config.json", {"num_labels": 10**12}, "the limit is"),
        ("config.json", {"hidden_act": "mine"}, "cannot be built"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B"]}}, "sets `auto_map`"),
        ("tokenizer_config.json", {"vocab": "words.txt"}, "files from elsewhere"),
        ("tokenizer_config.json", {"tokenizer_class": "RagTokenizer"}, "not one that certmark"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "tokenizer.json alone"),
        ("tokenizer.json", {"model": 3}, "tokenizer cannot be used"),
    ],
)
def test_settings_that_reach_out_or_do_not_fit_are_refused(file, changes, said, bert):
    edit(bert / file, **changes)

    with pytest.raises(InputError, match=said):
        read(bert)


def test_timm_gets_no_argument_that_names_a_file(tmp_path):
    save_file({"weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}
    arguments = {"checkpoint_path": str(tmp_path / "other.pth")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": arguments}))

    with pytest.raises(InputError, match="`checkpoint_path`, which is not passed on"):
        read(tmp_path)


def test_a_folder_that_cannot_be_built_is_still_read_as_tensors_and_says_why(bert):
    (bert / "adapter_config.json").write_text("{}")
    files, options = model_files(bert), ModelOptions()

    reading, model = model_reading(files, options, lambda: read_model(files, options))

    assert (model, reading.info.architecture) == (None, "none")
    assert reading.info.weights.keys() == load_file(bert / "model.safetensors").keys()
    assert "Merge the adapter" in reading.info.warnings[0].message


@pytest.mark.parametrize(
    ("names", "kept"),
    [(("dog", "cat", "LABEL_2"), True), (("LABEL_1", "LABEL_0", "LABEL_2"), True), (None, False)],
)
def test_class_names_are_the_librarys_unless_it_made_them_all_up(names, kept, tmp_path):
    image_folder(tmp_path, **{"id2label": dict(enumerate(names))} if names else {})
    wanted = tuple(transformers.AutoConfig.from_pretrained(tmp_path).id2label.values())
    assert read(tmp_path).info.class_names == (wanted if kept else None)


@pytest.mark.parametrize("crop", [224, 256])
def test_a_crop_is_looked_for_at_the_size_that_the_network_is_read_at(crop, tmp_path):
    image_folder(tmp_path)
    processor = transformers.BitImageProcessor(
        do_resize=False, crop_size={"height": crop, "width": crop}
    )
    processor.save_pretrained(tmp_path)
    info = read(tmp_path).info
    sent = processor(pictures(info.input_shape[1])[0], return_tensors="pt")["pixel_values"]
    assert bool(departures_of(info.model_dump())) == (sent.shape[1:] != info.input_shape)


@pytest.mark.parametrize(
    "names",
    [
        {"labels": ["dog", "cat"]},
        {"pretrained_cfg": {"input_size": [3, 32, 32], "label_names": ["dog", "cat"]}},
    ],
)
def test_timms_class_names_are_found_where_timm_finds_them(names, tmp_path):
    network = timm.create_model("test_resnet", num_classes=2)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    flat = {"architecture": "test_resnet", "num_classes": 2, "input_size": [3, 32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(flat | names))
    wanted = timm.create_model(f"local-dir:{tmp_path}").pretrained_cfg["label_names"]
    assert read(tmp_path).info.class_names == tuple(wanted)


@pytest.mark.parametrize(("width", "is_odd"), [(64, False), (32, True)])
def test_pictures_so_narrow_that_pytorch_can_get_them_wrong_are_a_departure(
    tmp_path, width, is_odd
):
    """The network shrinks each side 32-fold."""
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    flat = {"architecture": "test_resnet", "num_classes": 1000, "input_size": [3, 64, width]}
    (tmp_path / "config.json").write_text(json.dumps(flat))

    named = ModelOptions(architecture="timm:test_resnet", input_shape=(3, 64, width))
    bare = read_model([NamedFile("model.safetensors", tmp_path / "model.safetensors")], named)

    for model in (read(tmp_path), bare):
        departures = departures_of(model.info.model_dump())
        assert ("odd_convolution" in {each.code for each in departures}) == is_odd


def test_an_architecture_that_timms_loader_builds_otherwise_is_refused(tmp_path):
    network = timm.create_model("fbnetc_100", num_classes=2)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True).bn1.eps != network.bn1.eps
    with pytest.raises(InputError, match="in another way when it loads"):
        read(tmp_path)


def test_a_processor_that_only_the_configuration_names_is_the_one_taken(tmp_path):
    network, _ = image_folder(tmp_path)
    edit(tmp_path / "preprocessor_config.json", image_processor_type=None, include_top=True)
    edit(tmp_path / "config.json", image_processor_type="EfficientNetImageProcessor")
    processor, x = transformers.AutoImageProcessor.from_pretrained(tmp_path), pictures(32)
    with torch.no_grad():
        close(ours(read(tmp_path), x), network(**processor([*x], return_tensors="pt")).logits)


def test_of_a_folders_normalisations_only_the_committed_one_is_free(tmp_path):
    image_folder(tmp_path)
    ways = [{}, {"mean": [0]}, {"std": [1]}, {"mean": [0], "std": [1]}]
    readings = [way | read(tmp_path, **way).info.model_dump(mode="json") for way in ways]
    free = [
        [not prices(each, committed, (3, 32, 32)) for each in readings] for committed in readings
    ]
    assert (free == np.eye(4)).all()


def test_a_network_is_not_free_both_with_its_folders_normalisation_and_without(tmp_path):
    image_folder(tmp_path)
    readings = [read(tmp_path).info.model_dump(mode="json")]
    (tmp_path / "preprocessor_config.json").unlink()
    readings.append(read(tmp_path, input_shape=(3, 32, 32)).info.model_dump(mode="json"))
    for committed, other in (readings, readings[::-1]):
        assert prices(committed, committed, (3, 32, 32)) == {}
        assert prices(other, committed, (3, 32, 32)) == {
            "image processor": pytest.approx(np.log10(128))
        }


def test_a_folder_that_its_own_library_cannot_run_is_refused(tmp_path):
    image_folder(tmp_path, "vit")
    edit(tmp_path / "config.json", return_dict=False)

    with pytest.raises(InputError, match="`return_dict` must be true"):
        read(tmp_path)
