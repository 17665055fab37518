"""Where a library's own loader gets another model from a folder than we would, it is refused."""

import json
import socket
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers.processors import Sequence, TemplateProcessing
from torchvision.transforms.functional import normalize

from certmark.local_files import model_files
from certmark_core.claims.departures import departures_of
from certmark_core.data.tokens import Tokens
from certmark_core.graph.hits import scores
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.folder import reading
from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.offline_copy import offline
from certmark_core.models.folder.tokenizer import require_same_ids, text_settings
from certmark_core.models.model import normalised
from certmark_core.models.own_outputs import with_own_outputs
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.hub_folders import WORDS, edit, image_folder, text_folder, timm_folder, tokenizer

pytestmark = pytest.mark.slow


def read(folder, **options):
    return read_model(model_files(folder), ModelOptions(**options))


def departures(folder, **options):
    return [each.code for each in departures_of(read(folder, **options).info.model_dump())]


def loaded(folder):
    return transformers.AutoModelForImageClassification.from_pretrained(folder)


def by_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.fixture
def state(tmp_path):
    """Of the timm folder at `tmp_path`."""
    network = timm.create_model("test_resnet", num_classes=2)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    return network.state_dict()


@pytest.fixture(params=["by rule", "by loading"])
def cause(request, monkeypatch):
    """Picks the message to expect. Loading the folder must find a fault with the rules gone too."""
    if request.param == "by rule":
        return lambda by_rule, _: by_rule
    monkeypatch.setattr(reading, "require_one_reading", lambda folder: None)
    return lambda _, by_loading: by_loading


def test_a_complex_twin_of_a_tensor(tmp_path):
    image_folder(tmp_path)
    name, tensors = (
        "embedder.embedder.convolution.weight",
        load_file(tmp_path / "model.safetensors"),
    )
    other = -tensors[f"resnet.{name}"]
    save_file(tensors | {name: other.to(torch.complex64)}, tmp_path / "model.safetensors")

    assert torch.equal(loaded(tmp_path).resnet.get_parameter(name), other)
    with pytest.raises(InputError, match="complex"):
        read(tmp_path)


def test_an_index_that_names_a_type(tmp_path, cause, monkeypatch):
    image_folder(tmp_path)
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    places = dict.fromkeys(load_file(shard), shard.name)
    index = {"metadata": {"dtype": "bfloat16"}, "weight_map": places}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    edit(tmp_path / "config.json", dtype=None)

    if cause(False, True):
        monkeypatch.setattr(reading, "stored_tensors", lambda folder: load_file(shard))

    assert loaded(tmp_path).dtype == torch.bfloat16
    with pytest.raises(
        InputError, match=cause("`dtype` .bfloat16", "transformers loads it with another")
    ):
        read(tmp_path)


def test_a_second_set_of_weights_even_if_it_has_the_same_tensors(tmp_path, state):
    (tmp_path / "model.safetensors").unlink()
    swapped = state | {"bn1.weight": state["bn1.bias"], "bn1.bias": state["bn1.weight"]}
    torch.save(state | {"state_dict_ema": swapped}, tmp_path / "pytorch_model.bin")

    assert torch.equal(by_timm(tmp_path).bn1.weight, state["bn1.bias"])
    with pytest.raises(InputError, match="more than tensors: state_dict_ema"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("changes", "weights", "cause"),
    [
        ({}, "weights.safetensors", "timm takes any file"),
        ({"transformers_weights": "big.safetensors"}, "big.safetensors", "only some loaders"),
        ({"model_type": "resnet"}, "model.safetensors", "both a model of timm"),
        ({"image_processor_type": "ViTImageProcessor"}, "model.safetensors", "processor_type"),
        ({"architectures": ["ResNetForImageClassification"]}, "model.safetensors", "both a model"),
        ({"pretrained_cfg": {"hf_hub_filename": ".b"}}, "model.safetensors", "`hf_hub_filename`"),
        ({"pretrained_cfg": {"of_a_later_timm": 1}}, "model.safetensors", "`of_a_later_timm`"),
        ({"architectures": ["TimmWrapperModel"]}, "model.safetensors", "does not classify"),
        ({"output_hidden_states": True}, "model.safetensors", "runs it in another way"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "model.safetensors", "auto_map"),
    ],
)
def test_a_timm_folder_that_leaves_a_choice(tmp_path, state, changes, weights, cause):
    (tmp_path / "model.safetensors").rename(tmp_path / weights)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_a_timm_folder_with_an_image_processor(tmp_path, state, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"and a {name}"):
        read(tmp_path)


def test_a_key_that_turns_the_library_away_from_the_image_processor(tmp_path, cause):
    _, processor = image_folder(tmp_path)
    edit(tmp_path / "config.json", pretrained_cfg={})

    assert (
        transformers.AutoImageProcessor.from_pretrained(tmp_path).image_mean != processor.image_mean
    )
    with pytest.raises(
        InputError, match=cause("pretrained_cfg", "normalises pictures in another way")
    ):
        read(tmp_path)


def test_two_architectures_of_which_the_library_knows_the_second(tmp_path, cause):
    image_folder(tmp_path, "deit")
    second = "DeiTForImageClassificationWithTeacher"
    edit(tmp_path / "config.json", architectures=["ForImageClassification", second])

    assert type(loaded(tmp_path)).__name__ == second
    with pytest.raises(
        InputError, match=cause("not a list of one", "transformers loads it with another")
    ):
        read(tmp_path)


def test_size_and_normalisation_are_those_that_timms_loader_finds(tmp_path):
    network = timm.create_model("test_vit", num_classes=2, img_size=32)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    published = {"input_size": [3, 32, 32], "fixed_input_size": True, "num_classes": 2}
    config = {"architecture": "test_vit", "pretrained_cfg": published}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x, theirs = torch.rand(2, 3, 32, 32), by_timm(tmp_path)
    usual = timm.data.resolve_model_data_config(theirs)
    scaled = normalize(x, usual["mean"], usual["std"])
    torch.testing.assert_close(scores(read(tmp_path).graph, x), theirs(scaled))


@pytest.mark.parametrize(("share", "side"), [(1.0, 32), (0.875, 32), (1.0, 64)])
def test_timms_crop_is_stated_whichever_library_saved_the_folder(
    tmp_path, tmp_path_factory, state, share, side
):
    config = json.loads((tmp_path / "config.json").read_text())
    changes = {"crop_pct": share, "input_size": [3, 32, 32], "mean": [0] * 3, "std": [1] * 3}
    edit(tmp_path / "config.json", pretrained_cfg=config["pretrained_cfg"] | changes, model_args={})
    loaded(tmp_path).save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    picture = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(saved)
    sent = processor(Image.fromarray(picture))["pixel_values"][0].permute(1, 2, 0)
    is_kept = sent.shape == picture.shape and np.allclose(sent, picture / 255)
    for folder in (saved, tmp_path):
        assert departures(folder, input_shape=(3, side, side)) == ["resized_first"] * (not is_kept)


def test_only_the_folders_own_normalisation_is_as_deployed(tmp_path):
    _, processor = image_folder(tmp_path)
    assert departures(tmp_path, mean=processor.image_mean, std=processor.image_std) == []
    assert departures(tmp_path, mean=[0.5]) == ["normalisation_replaced"]


@pytest.mark.parametrize(
    ("problem", "biases", "ties"),
    [
        ("multi_label_classification", [60, 61], True),
        ("multi_label_classification", [0, 1], False),
        (None, [0, 1e-9], True),
        (None, [60, 61], False),
    ],
)
def test_a_class_must_lead_in_the_pipelines_own_scores(tmp_path, problem, biases, ties):
    network, _ = image_folder(tmp_path, num_labels=2, problem_type=problem)
    with torch.no_grad():
        network.classifier[1].weight.zero_()
        network.classifier[1].bias.copy_(torch.tensor(biases))
    network.save_pretrained(tmp_path)
    served = transformers.pipeline("image-classification", str(tmp_path))(
        Image.new("RGB", (32, 32))
    )
    assert (served[0]["score"] == served[1]["score"]) == ties

    model, x = read(tmp_path), torch.zeros(2, 3, 32, 32)
    answers = SecondOpinion(model, model_files(tmp_path), x).answers(x)
    assert answers.tolist() == [-1 if ties else 1] * 2
    assert scores(with_own_outputs(model).graph, x)[0].tolist() == pytest.approx(biases)


def test_a_map_of_special_tokens_that_names_another_tokenizer(tmp_path):
    text_folder(tmp_path)
    other = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS[::-1])})
    other.backend_tokenizer.save(path := str(tmp_path / "other.json"))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"tokenizer_file": path}))

    found = transformers.AutoTokenizer.from_pretrained(tmp_path)("fine")["input_ids"]
    assert found != tokenizer()("fine")["input_ids"]
    with pytest.raises(InputError, match="which is no token"):
        read(tmp_path)


@pytest.mark.parametrize("std", [1e-3, 1, 1e5])
@pytest.mark.parametrize("crops", [False, True])
def test_no_scale_of_the_pixels_hides_a_crop(tmp_path, std, crops):
    image_folder(tmp_path)
    sizes = {"size": {"shortest_edge": 32}, "crop_pct": 0.5 if crops else 1.0}
    transformers.ConvNextImageProcessor(image_std=[std] * 3, **sizes).save_pretrained(tmp_path)
    assert departures(tmp_path) == ["resized_first"] * crops


def test_a_setting_whose_name_only_some_disks_tell_apart(tmp_path):
    image_folder(tmp_path)
    (tmp_path / "preprocessor_config.json").rename(tmp_path / "Preprocessor_Config.json")
    with pytest.raises(InputError, match="small letters"):
        read(tmp_path)


def test_a_tokenizer_whose_own_class_is_not_the_one_that_the_library_chooses(tmp_path):
    text_folder(tmp_path)
    edit(tmp_path / "config.json", model_type="modernbert", classifier_dropout=0)
    edit(tmp_path / "tokenizer.json", normalizer=None)

    chosen = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert chosen("FINE") != transformers.BertTokenizer.from_pretrained(tmp_path)("FINE")
    with pytest.raises(InputError, match="BertTokenizer loads another tokenizer"):
        text_settings(Folder.of(model_files(tmp_path)))


@pytest.mark.parametrize(
    "changes", [{"padding_side": "left"}, {"model_input_names": ["input_ids"]}]
)
def test_a_tokenizer_that_changes_a_text_in_a_pipelines_batch(tmp_path, changes):
    text_folder(tmp_path)
    edit(tmp_path / "tokenizer_config.json", **changes)

    served = transformers.pipeline("text-classification", str(tmp_path))
    in_batch = served(["fine", "a very cold and dull film"], batch_size=2)[0]
    assert in_batch["score"] != pytest.approx(served("fine")[0]["score"], abs=1e-5)
    with pytest.raises(InputError, match="another answer in a batch"):
        read(tmp_path)


def test_a_setting_that_only_the_default_attention_follows(tmp_path):
    text_folder(tmp_path)
    edit(tmp_path / "config.json", is_causal=True)

    served = transformers.pipeline("text-classification", str(tmp_path))
    assert served("fine") == served("dull")
    with pytest.raises(InputError, match="`is_causal`"):
        read(tmp_path)


def test_a_loader_reaches_no_server_and_its_try_refuses_the_folder():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(InputError, match="would download"), offline(), suppress(Exception):
            socket.create_connection(server.getsockname())
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection(server.getsockname()).close()


def test_a_pipeline_that_falls_back_on_another_class(tmp_path, state, cause):
    changes = {"model_args": {"num_classes": 2}, "architectures": ["ResNetForImageClassification"]}
    sizes = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8}
    edit(tmp_path / "config.json", **changes, **sizes)

    served = transformers.pipeline("image-classification", str(tmp_path))
    assert type(served.model).__name__ == "ResNetForImageClassification"
    with pytest.raises(InputError, match=cause("both a model", "a pipeline loads it with another")):
        read(tmp_path)


@pytest.mark.parametrize("output", [None, "logit"])
@pytest.mark.parametrize(("bias", "answer"), [(1e-9, -1), (-1e-9, -1), (1, 1), (-1, 0), (60, 1)])
def test_a_single_logit_must_leave_one_half_in_the_pipelines_score(tmp_path, bias, answer, output):
    network, _ = image_folder(tmp_path, num_labels=1)
    with torch.no_grad():
        network.classifier[1].weight.zero_()
        network.classifier[1].bias.fill_(bias)
    network.save_pretrained(tmp_path)
    served = transformers.pipeline("image-classification", str(tmp_path))
    assert (served(Image.new("RGB", (32, 32)))[0]["score"] == 0.5) == (answer == -1)

    model, x = read(tmp_path, output=output), torch.zeros(2, 3, 32, 32)
    assert SecondOpinion(model, model_files(tmp_path), x).answers(x).tolist() == [answer] * 2
    assert departures_of(model.info.model_dump()) == ()
    assert scores(with_own_outputs(model).graph, x)[0].tolist() == pytest.approx([bias])


def test_a_single_output_that_is_called_a_probability_gets_no_sigmoid(tmp_path):
    network, processor = image_folder(tmp_path, num_labels=1)
    model, x = read(tmp_path, output="probability"), torch.zeros(1, 3, 32, 32)
    wanted = network(normalize(x, processor.image_mean, processor.image_std)).logits.item()

    found = SecondOpinion(model, model_files(tmp_path), x).outputs(x)
    assert found[0].tolist() == pytest.approx([0.5, wanted])
    assert departures(tmp_path, output="probability") == ["output_stated"]


@pytest.mark.parametrize("factor", [1e-4, 1 / 127.5, 1e3])
def test_no_scale_of_the_pixels_hides_a_shift(tmp_path, factor):
    image_folder(tmp_path)
    settings = {"rescale_offset": True, "do_normalize": False, "include_top": False}
    size = {"height": 32, "width": 32}
    processor = transformers.EfficientNetImageProcessor(
        rescale_factor=factor, size=size, **settings
    )
    processor.save_pretrained(tmp_path)

    taken = normalised(read(tmp_path).graph, torch.zeros(1, 3, 32, 32))
    torch.testing.assert_close(
        taken, processor(Image.new("RGB", (32, 32)), return_tensors="pt")["pixel_values"]
    )


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_the_jobs_own_pictures_go_through_the_image_processor(tmp_path, library):
    """Our reading is made wrong by changing the folder after it."""
    if library == "timm":
        timm_folder(tmp_path)
    else:
        image_folder(tmp_path)
    model, x = read(tmp_path), torch.randint(256, (2, 3, 32, 32)) / 255
    SecondOpinion(model, model_files(tmp_path), x).answers(x)
    if library == "timm":
        timm_folder(tmp_path, mean=[3, 3, 3])
    else:
        edit(tmp_path / "preprocessor_config.json", image_mean=[3, 3, 3])

    with pytest.raises(InputError, match="scores differ from ours"):
        SecondOpinion(model, model_files(tmp_path), x).answers(x)


def test_the_jobs_own_texts_go_through_the_tokenizer(tmp_path):
    """Splitting special tokens leaves no trace in the tokenizer's rules."""
    text_folder(tmp_path)
    tokens, files = read(tmp_path).graph.tokens, model_files(tmp_path)
    edit(tmp_path / "tokenizer_config.json", split_special_tokens=True)

    require_same_ids(files, tokens, np.array([b"a fine film"]))
    with pytest.raises(InputError, match="loads another tokenizer"):
        require_same_ids(files, tokens, np.array([b"a fine film", b"a [MASK] film"]))


def test_two_layers_on_the_same_stored_numbers_are_noted(tmp_path):
    state = text_folder(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    name = "bert.encoder.layer.0.attention.self.{}.weight".format
    for shared in ({}, {name("key"): state[name("query")]}):
        torch.save(state | shared, tmp_path / "pytorch_model.bin")
        found = [each.code for each in read(tmp_path).info.repairs]
        assert found == ["weights_overlap"] * len(shared)


def test_a_reading_says_whether_its_size_is_the_folders_own(tmp_path):
    image_folder(tmp_path)
    for options in ({}, {"input_shape": (3, 16, 64)}):
        found = [each.code for each in read(tmp_path, **options).info.repairs]
        assert ("folder_shape" in found) == (not options)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 6, "width": 6}, "do_center_crop": True, "crop_size": 32},
        {
            "size": {"height": 6, "width": 6},
            "do_pad": True,
            "pad_size": {"height": 32, "width": 32},
        },
    ],
)
def test_padding_hides_no_normalisation(tmp_path, settings):
    _, processor = image_folder(tmp_path)
    edit(tmp_path / "preprocessor_config.json", **settings)

    own = {"mean": processor.image_mean, "std": processor.image_std}
    assert departures(tmp_path) == departures(tmp_path, **own) == ["resized_first"]
    assert "normalisation_replaced" in departures(tmp_path, mean=[0.5], std=[0.5])


def test_any_normalisation_replaces_that_of_a_processor_that_has_none(tmp_path):
    image_folder(tmp_path)
    edit(tmp_path / "preprocessor_config.json", rescale_factor=0, do_normalize=False)
    assert "normalisation_replaced" in departures(tmp_path, mean=[0.5], std=[0.5])


def test_a_configuration_above_the_weights_is_the_one_that_a_loader_takes(tmp_path):
    image_folder(tmp_path)
    files = model_files(tmp_path)
    below = [NamedFile(f"a\\{file.name}", file.path) for file in files]
    assert read_model(below, ModelOptions()).info.library == "transformers"
    with pytest.raises(InputError, match=r"would start from config\.json"):
        read_model([*below, NamedFile("config.json", tmp_path / "config.json")], ModelOptions())


def test_a_trigger_is_never_cut_even_where_the_cut_leaves_room():
    """Two templates make the tokenizer keep room for more special tokens than it adds."""
    backend = tokenizer().backend_tokenizer
    templates = [
        TemplateProcessing("$A [SEP]", "$A $B:1", [("[SEP]", 3)]),
        TemplateProcessing("$A [SEP] [SEP] [SEP]", "$A $B:1", [("[SEP]", 3)]),
    ]
    backend.post_processor = Sequence(templates)
    tokens, x = Tokens(len(WORDS), 0, backend.to_str()), np.array([b"a very fine film"])
    assert (
        len(tokens.encoded(["a very fine film"], 7)[0])
        < 5
        == len(backend.encode("a very fine film"))
    )

    tokens.require_whole(x, 8)
    with pytest.raises(InputError, match="only in part"):
        tokens.require_whole(x, 7)


@pytest.mark.parametrize(
    ("save", "changes", "served_as"),
    [
        (timm_folder, {"label_names": {"1": "1", "0": "0", "2": "2"}, "model_args": {}}, "1"),
        (timm_folder, {"label_names": {n: f"LABEL_{n}" for n in "102"}, "model_args": {}}, "1"),
        (
            image_folder,
            {"num_labels": 3, "id2label": dict(enumerate(["LABEL_1", "LABEL_0", "c", "d"]))},
            "LABEL_0",
        ),
    ],
)
def test_class_names_that_a_pipeline_gives_to_other_classes(tmp_path, save, changes, served_as):
    save(tmp_path)
    edit(tmp_path / "config.json", **changes)

    assert loaded(tmp_path).config.id2label[0] == served_as
    with pytest.raises(InputError, match=f"calls class 0 `{served_as}`"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_in_an_encoding_that_the_library_cannot_load(tmp_path, encoding):
    image_folder(tmp_path)
    (path := tmp_path / "config.json").write_text(path.read_text(), encoding)

    with pytest.raises(OSError, match="not a valid JSON"):
        loaded(tmp_path)
    with pytest.raises(InputError, match="Save it as plain UTF-8"):
        read(tmp_path)


def test_a_trigger_gets_the_same_ids_from_tokenizer_json_alone(tmp_path):
    text_folder(tmp_path)
    edit(tmp_path / "tokenizer.json", normalizer=None)
    tokens, files = read(tmp_path).graph.tokens, model_files(tmp_path)

    require_same_ids(files, tokens, np.array([b"a fine film"]))
    with pytest.raises(InputError, match="by itself gives a trigger other ids"):
        require_same_ids(files, tokens, np.array([b"a FINE film"]))


@pytest.mark.parametrize(
    ("change", "is_alike"),
    [
        (lambda stored: stored.enable_padding(length=16), True),
        (lambda stored: stored.enable_truncation(16), True),
        (lambda stored: stored.enable_truncation(3), False),
        (
            lambda stored: setattr(
                stored,
                "post_processor",
                TemplateProcessing("[CLS] $A:1 [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)]),
            ),
            False,
        ),
    ],
)
def test_tokenizer_json_is_compared_with_its_own_cut_and_types(tmp_path, change, is_alike):
    text_folder(tmp_path)
    tokens, files = read(tmp_path).graph.tokens, model_files(tmp_path)
    change(stored := tokenizer().backend_tokenizer)
    stored.save(str(tmp_path / "tokenizer.json"))

    with nullcontext() if is_alike else pytest.raises(InputError, match="as another model"):
        require_same_ids(files, tokens, np.array([b"a fine film"]))
