import numpy as np
import torch
from scipy import stats

from certmark_core.fingerprint.key import Key
from support.fingerprinting import chacha20, key_by_definition

SECRET = bytes(range(32))


def test_the_reference_cipher_gives_the_block_in_rfc_8439():
    block = chacha20(SECRET, 1, bytes.fromhex("000000090000004a00000000"))
    assert block.hex().startswith(
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    )


def test_the_key_follows_its_definition_and_any_slice_can_be_made_alone():
    key, wanted = Key(SECRET), key_by_definition(SECRET, "fc.weight", (9, 50))
    torch.testing.assert_close(key.like("fc.weight", wanted), wanted)
    for start, count in ((0, 1), (63, 2), (64, 64), (130, 320)):
        part = wanted.flatten()[start : start + count] * 2**0.5
        assert key.units("fc.weight", start, count).tolist() == part.round().tolist()


def test_it_counts_eight_fair_coins_and_is_never_printed():
    counts = np.bincount(Key(SECRET).units("w", 0, 200_000) + 4)
    assert stats.chisquare(counts, 200_000 * stats.binom.pmf(range(9), 8, 0.5)).pvalue > 1e-3
    assert repr(Key(SECRET)) == "Key()"
