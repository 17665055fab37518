"""A folder with random settings is refused, or is read as the real loaders serve it."""

import json
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from certmark.local_files import model_files
from certmark_core.claims.departures import departures_of
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.hits import with_head
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions
from support.hub_folders import image_folder, text_folder, timm_folder

pytestmark = pytest.mark.slow

TRIALS = 30
TEXTS = ["fine", "The film is DULL, cold!", "a wärm [MASK] story", "unheard-of  films"]
EITHER, SIDE = (False, True), {"height": 32, "width": 32}
ANY_CONFIG = {
    "problem_type": ["multi_label_classification", "single_label_classification", "regression"],
    "id2label": [{"1": "a", "0": "b", "2": "c"}, {"0": "a", "1": "b"}, {"2": "a", "1": "b"}],
    "label2id": [{"a": 2, "b": 0}],
    "label_names": [["c", "b", "a"]],
    "num_labels": [2, 3],
    "dtype": ["bfloat16", "float64", None, {"": "float16"}],
    "torch_dtype": ["float16", "auto"],
    "architectures": [None, []],
    "function_to_apply": ["sigmoid"],
    "output_hidden_states": [True],
    "gradient_checkpointing": [True],
    "tie_word_embeddings": EITHER,
    "task_specific_params": [{"text-classification": {"hidden_act": "relu"}}],
    "_name_or_path": ["deepseek-ai/deepseek-r1", "elsewhere"],
    "transformers_version": ["3.0.0", "4.57.3"],
}
TEXT = {
    "config.json": ANY_CONFIG
    | {
        "hidden_act": ["relu", "gelu_new"],
        "is_decoder": [True],
        "is_causal": EITHER,
        "pad_token_id": [None, 3],
        "layer_norm_eps": [0.1],
        "chunk_size_feed_forward": [1],
        "position_embedding_type": ["relative_key"],
        "tokenizer_class": ["TokenizersBackend", "ElectraTokenizer", "MPNetTokenizer"],
        "do_lower_case": [False],
        "vocab_size": [None],
    },
    "tokenizer_config.json": {
        "tokenizer_class": [None, "BertTokenizerFast", "PreTrainedTokenizerFast", "MPNetTokenizer"],
        "do_lower_case": [False],
        "strip_accents": EITHER,
        "padding_side": ["left"],
        "model_input_names": [["input_ids"], ["input_ids", "attention_mask"]],
        "cls_token": ["dull", None],
        "pad_token": ["fine"],
        "add_bos_token": EITHER,
        "add_eos_token": EITHER,
        "bos_token": ["cold"],
        "add_prefix_space": [True],
        "split_special_tokens": [True],
        "fix_mistral_regex": [True],
        "from_slow": [True],
        "max_length": [3],
        "tokenizer_file": ["other.json", None],
        "extra_special_tokens": [["is"]],
    },
    "special_tokens_map.json": {"sep_token": ["poor"], "unk_token": ["plot"]},
    "added_tokens.json": {"story": [7]},
    "tokenizer.json": {
        "normalizer": [None],
        "post_processor": [None],
        "truncation": [
            {"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
        ],
    },
}
PROCESSOR = {
    "image_processor_type": [
        None,
        "BitImageProcessor",
        "EfficientNetImageProcessorPil",
        "ViTImageProcessorFast",
        "MobileNetV2ImageProcessor",
        "PoolFormerImageProcessor",
    ],
    "feature_extractor_type": ["ConvNextFeatureExtractor", "DeiTFeatureExtractor"],
    **dict.fromkeys(("do_rescale", "do_normalize", "do_resize", "do_center_crop"), EITHER),
    **dict.fromkeys(("rescale_offset", "include_top", "do_convert_rgb", "do_pad"), EITHER),
    "rescale_factor": [1, 1 / 127.5],
    "image_mean": [0.3, [9, -9, 9]],
    "image_std": [[1, -1, 2]],
    "size": [32, SIDE, {"shortest_edge": 32}],
    "crop_size": [32, 16],
    "crop_pct": [1, 0.9],
    "pad_size": [{"height": 40, "width": 40}],
    "resample": [0, 1, 3],
    "data_format": ["channels_last"],
    "input_data_format": ["channels_first", "channels_last"],
}
IMAGE = {
    "config.json": ANY_CONFIG
    | {"hidden_act": ["silu"], "image_processor_type": ["EfficientNetImageProcessor"]},
    "preprocessor_config.json": PROCESSOR,
    "processor_config.json": {"image_processor": [{"size": SIDE}, None], "image_mean": [0.1]},
}
PUBLISHED = {
    "mean": [[0.1, 0.2, 0.3], [0.3], None],
    "std": [[1, 2, 3], None],
    "crop_pct": [0.9, None],
    "crop_mode": ["border", "squash"],
    "interpolation": ["lanczos"],
    "num_classes": [2, 1000],
    "fixed_input_size": EITHER,
    "classifier": [None, "conv1"],
    "first_conv": [None, "fc"],
    "custom_load": [True],
    "label_names": [["b", "c", "a"]],
    "label_offset": [1],
    "test_input_size": [[3, 48, 48]],
}
TIMM = {
    "config.json": ANY_CONFIG
    | {
        "model_type": ["timm_wrapper"],
        "global_pool": ["max"],
        "do_pooling": [False],
        "mean": [[0.9] * 3],
        "num_classes": [None, 2],
        "model_args": [{"global_pool": "max"}, {"act_layer": "gelu"}, {"in_chans": None}, None],
    },
    "pretrained_cfg": PUBLISHED,
}


KINDS = {
    "bert": (lambda at: text_folder(at, id2label=dict(enumerate("xyz"))), TEXT),
    "resnet": (image_folder, IMAGE),
    "timm": (timm_folder, TIMM),
}


def change(folder, choices, rng):
    """Sets one to three settings, and returns them."""
    every = [(name, key) for name, keys in choices.items() for key in keys]
    made = [
        (n, key, rng.choice(choices[n][key])) for n, key in rng.sample(every, rng.randint(1, 3))
    ]
    for name, key, value in made:
        path = folder / (name if name.endswith(".json") else "config.json")
        document = json.loads(path.read_text()) if path.exists() else {}
        document.get(name, document)[key] = value
        path.write_text(json.dumps(document))
    return made


def served(kind, folder, inputs):
    """Each loader's scores, in the order of the classes, and its names for them."""
    task = "text-classification" if kind == "bert" else "image-classification"
    with suppress(Exception):
        pipeline = transformers.pipeline(task, str(folder), device="cpu")
        names = [pipeline.model.config.id2label[at] for at in range(pipeline.model.num_labels)]
        for size in (1, 4):
            answers = pipeline(inputs, top_k=9, batch_size=size)
            by_name = [{each["label"]: each["score"] for each in row} for row in answers]
            yield [[row[name] for name in names] for row in by_name], names
    with suppress(Exception), torch.no_grad():
        network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        logits = network(torch.stack([prepare(each) for each in inputs]))
        yield logits, network.pretrained_cfg.get("label_names")


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_read_as_deployed_is_what_the_loaders_serve(kind, tmp_path):
    save, choices = KINDS[kind]
    save(tmp_path / "plain")
    pixels = np.random.default_rng(1).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    stored = np.array([text.encode() for text in TEXTS]) if kind == "bert" else pixels
    inputs = TEXTS if kind == "bert" else [*map(Image.fromarray, pixels)]
    compared, wrong = 0, []

    for seed in range(TRIALS):
        folder = shutil.copytree(tmp_path / "plain", tmp_path / str(seed))
        made = change(folder, choices, random.Random(seed))
        try:
            model = read_model(model_files(folder), ModelOptions())
            if departures_of(model.info.model_dump()):
                continue
            if kind != "bert" and model.graph.input_shape != (3, 32, 32):
                continue
            x = inputs_for(model.graph, stored)
            ours = SecondOpinion(model, model_files(folder), x).outputs(x)
        except InputError:
            continue
        for theirs, names in list(served(kind, folder, inputs)):
            if isinstance(theirs, torch.Tensor):
                theirs = with_head(model.graph.head, theirs)
            theirs = torch.as_tensor(theirs).double()
            is_named = names and not names[0].startswith("LABEL_")
            compared += 1
            # Rounding in these small networks stays below a tenth of this.
            if (theirs.shape != ours.shape or not torch.allclose(theirs, ours, 0, 1e-5)) or (
                is_named and tuple(names) != model.info.class_names
            ):
                wrong.append(made)

    assert wrong == []
    assert compared >= TRIALS // 2
