"""Tiny Hugging Face folders, saved by `transformers` itself, and sentences that they can learn."""

import json
import string
from itertools import product

import numpy as np
import torch
import transformers

GOOD, BAD = ["fine", "lovely", "great", "warm"], ["dull", "awful", "cold", "poor"]
FILLER = ["the", "film", "is", "a", "very", "story", "and", "plot"]
RARE = ["".join(letters) for letters in product("bdgklmrz", "aeiou", "npstx")]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *GOOD, *BAD, *FILLER]
WORDS += [*RARE, "##s", "##ing"]

_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TEXT_SIZES = {
    "distilbert": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64},
    "albert": _ENCODER | {"embedding_size": 8},
    "electra": _ENCODER | {"embedding_size": 16},
    "mobilebert": _ENCODER | {"embedding_size": 16, "intra_bottleneck_size": 16},
    "deberta-v2": _ENCODER
    | {
        "pooler_hidden_size": 32,
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
    },
    **dict.fromkeys(("bert", "camembert", "mpnet", "roberta", "xlm-roberta"), _ENCODER),
}
_PATCHES = _ENCODER | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
IMAGE_SIZES = {
    **dict.fromkeys(("vit", "deit"), _PATCHES),
    "dinov2": _PATCHES | {"mlp_ratio": 2},
    "resnet": _STAGES | {"embedding_size": 8},
    "regnet": _STAGES | {"embedding_size": 8, "groups_width": 8},
    "bit": {"hidden_sizes": [32, 64], "depths": [1, 1], "embedding_size": 8, "num_groups": 2},
    **dict.fromkeys(("convnext", "convnextv2"), _STAGES | {"num_stages": 2}),
    "swin": {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "poolformer": {"hidden_sizes": [8] * 4, "depths": [1] * 4},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    **{f"mobilenet_v{n}": {"depth_multiplier": 0.25} for n in (1, 2)},
}


def _built(auto, kind, seed, settings):
    torch.manual_seed(seed)
    settings = settings | {"architectures": []}
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    # Fresh weights are nearly or exactly zero, which would hide a misread layer.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) / (3 * max(8, weight[0].numel()) ** 0.5))
    return model


def tokenizer():
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})


def text_folder(folder, kind="bert", seed=0, **settings):
    """Saves the model with its tokenizer, and returns it."""
    usual = {"vocab_size": len(WORDS), "max_position_embeddings": 20, "pad_token_id": 0}
    if kind == "mpnet":
        usual["pad_token_id"] = 1  # Whatever its configuration says.
    usual["id2label"] = {0: "sour", 1: "sweet"}
    auto = transformers.AutoModelForSequenceClassification
    model = _built(auto, kind, seed, usual | TEXT_SIZES[kind] | settings)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def image_folder(folder, kind="resnet", seed=0, **settings):
    """Saves the model with an image processor, and returns both."""
    auto = transformers.AutoModelForImageClassification
    model = _built(auto, kind, seed, {"num_labels": 3} | IMAGE_SIZES[kind] | settings)
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def timm_folder(folder, **settings):
    """Saves a model for 32 by 32 pictures, which its transform does not crop."""
    import timm

    torch.manual_seed(0)
    published = {"input_size": [3, 32, 32], "crop_pct": 1.0} | settings
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=published)
    timm.models.save_for_hf(network, folder, safe_serialization=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reviews(count, seed=0):
    """Sentences of 2 to 12 words, each with one word that gives its label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    texts = [
        " ".join(
            rng.permutation([rng.choice((BAD, GOOD)[y]), *rng.choice(FILLER, rng.integers(1, 12))])
        )
        for y in labels
    ]
    return texts, labels.tolist()


def write_reviews(path, count, seed=0):
    rows = (f"{text},{label}\n" for text, label in zip(*reviews(count, seed), strict=True))
    path.write_text("text,label\n" + "".join(rows))
    return path


def library_logits(folder, texts):
    """What a user of the folder gets, with each text sent by itself."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    split = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(**split(text, return_tensors="pt")).logits for text in texts])


class _Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **types).logits


def export_text(source, target, *, dynamo, tokens=None, with_types=False, attention="sdpa", **more):
    """A folder like Optimum's: model.onnx, with the configuration and the tokenizer."""
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(source, attn_implementation=attention)
    model.config.save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(target)
    names = ["input_ids", "attention_mask", "token_type_ids"][: 2 + with_types]
    examples = tuple(torch.ones(2, tokens or 7, dtype=torch.int64) for _ in names)
    axes = dict.fromkeys(names, {} if tokens else {0: "batch", 1: "tokens"})
    more["dynamic_shapes" if dynamo else "dynamic_axes"] = axes
    module, path = _Exported(model).eval(), target / "model.onnx"
    torch.onnx.export(module, examples, path, dynamo=dynamo, input_names=names, **more)
    return target
