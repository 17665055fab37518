"""The ways of making a vector φ from a suspect.

The p-value holds only if nothing that has seen a key shapes φ, so the import rules keep keys and
secrets out of this package.
"""
