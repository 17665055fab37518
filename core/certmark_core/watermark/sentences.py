"""The `tokens` scheme: triggers that are a few random words of a text model's vocabulary.

They are kept as text, so each model reads them with its own tokenizer, and an endpoint can be sent
them. Most words of a vocabulary are rare, so a task's own data seldom moves their embeddings.
"""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.tokens import Tokens, refusing_tokenizer
from certmark_core.graph.text_graph import LENGTHS
from certmark_core.schemas.errors import InputError

_TRIES_PER_TRIGGER = 20


def sentences(tokens: Tokens, count: int, rng: np.random.Generator) -> NDArray[np.bytes_]:
    """Different texts of LENGTHS[0] tokens each, which decoding those tokens gives back."""
    tokenizer, found = tokens.opened(LENGTHS[-1]), dict[str, None]()
    with refusing_tokenizer():
        pieces = tokenizer.decode_batch([[n] for n in range(tokenizer.get_vocab_size())])
        words = sorted({w for w in map(str.strip, pieces) if w.isalnum() and w == w.lower()})
        # A word must be one token at the start of a text and after a space.
        twice = tokenizer.encode_batch([f"{w} {w}" for w in words], add_special_tokens=False)
        words = [w for w, each in zip(words, twice, strict=True) if len(each) == 2 and len(w) > 1]
        length = LENGTHS[0] - tokenizer.num_special_tokens_to_add(False)
        for _ in range(count * _TRIES_PER_TRIGGER if words and length > 0 else 0):
            text = " ".join(words[at] for at in rng.integers(len(words), size=length))
            ids = tokenizer.encode(text).ids
            if len(ids) == LENGTHS[0] and tokenizer.decode(ids).strip() == text:
                found[text] = None
            if len(found) == count:
                return np.array([text.encode() for text in found], np.bytes_)
    raise InputError(
        "too_few_words",
        f"The tokenizer has {len(words):,} whole words, which do not give {count:,} triggers.",
        "Use a smaller `count`, or a model whose tokens are words.",
    )


def write_sentences(path: Path, x: NDArray[np.bytes_]) -> None:
    """For querying a suspect: a zip of `inputs.csv`, and `answers.csv` to fill in."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        rows = (f"{row},{text.decode()}\n" for row, text in enumerate(x.tolist()))
        archive.writestr("inputs.csv", "id,text\n" + "".join(rows))
        archive.writestr("answers.csv", "id,label\n" + "".join(f"{i},\n" for i in range(len(x))))
