"""A damaged file gets a clear refusal, or a reading of exactly what it holds."""

import random

import pytest
import torch
from safetensors.torch import load_file

from certmark_core.schemas.errors import InputError
from support.model_files import mlp, read, refusal

STATE = mlp(3, 2, 2).state_dict()
SAVERS = {
    "safetensors": lambda files: files.safetensors(STATE),
    "zip": lambda files: files.checkpoint({"model": STATE, "epoch": 1}),
    "pre-1.6": lambda files: files.checkpoint({"model": STATE, "epoch": 1}, old=True),
}


def damage(content, rng):
    at, length = rng.randrange(len(content)), rng.randint(1, 16)
    before, after = content[:at], content[at + length :]
    return rng.choice(
        [
            before,
            before + after,
            before + bytes(length) + after,
            before + rng.randbytes(length) + after,
            before + rng.randbytes(length) + content[at:],
            before + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :],
        ]
    )


def held(kind, file):
    """Only the zip format has checksums. In the others, a changed number is a valid file."""
    if kind == "zip":
        return STATE
    if kind == "safetensors":
        return load_file(file.path)
    content = torch.load(file.path, weights_only=True)
    return next(value for value in content.values() if isinstance(value, dict))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", SAVERS)
def test_damage_is_refused_or_harmless(files, kind):
    content, rng = SAVERS[kind](files).path.read_bytes(), random.Random(kind)
    refusals, readings = [], 0

    for _ in range(400):
        file = files.raw(damage(content, rng))
        try:
            weights = read(file, architecture="mlp").graph.weights
        except InputError as error:
            refusals.append(str(error))
        else:
            torch.testing.assert_close(dict(weights), dict(held(kind, file)), rtol=0, atol=0)
            readings += 1

    assert readings > 0
    assert len(refusals) > 200
    assert all(text.replace("\n", "").isprintable() and text.endswith(".") for text in refusals)
    assert not any("weights_only" in text for text in refusals)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_truncated_file_is_called_damaged(files, kind):
    content = SAVERS[kind](files).path.read_bytes()

    for kept in (40, len(content) // 2, len(content) - 1):
        assert "cut short" in refusal(files.raw(content[:kept]), "damaged_file")
