"""Limits on a file of weights, beside those on every graph. Each is checked before it is spent."""

MAX_UNPACKED_BYTES = 8 * 2**30
MAX_INDEX_BYTES = 32 * 2**20
MAX_PLAIN_LAYERS = 500
MAX_CLASSES = 100_000
