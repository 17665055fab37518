"""The published DistilBERT, from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FILES = ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt")


def distilbert():
    """Its folder, without the copies of the weights for other frameworks."""
    paths = [hf_hub_download(DISTILBERT, name) for name in _FILES]
    return Path(paths[0]).parent
