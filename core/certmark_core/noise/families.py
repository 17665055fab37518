"""Every noise family, and the methods that use them.

The list is the schema's `NoiseFamily`. Each name in it is a module here that sets `FAMILY`.
"""

from importlib import import_module
from typing import get_args

from certmark_core.noise.law import Noise, ProofKind
from certmark_core.schemas.watermark import NoiseFamily

FAMILIES: dict[str, type[Noise]] = {
    name: import_module(f"certmark_core.noise.{name}").FAMILY for name in get_args(NoiseFamily)
}

SAMPLING_METHODS: dict[str, tuple[type[Noise], ProofKind]] = {
    method: (family, proof) for family in FAMILIES.values() for method, proof in family.methods
}


def family_of(method: str) -> type[Noise]:
    """The noise that a sampling method adds. Any other method raises KeyError."""
    return SAMPLING_METHODS[method][0]


def proof_of(method: str) -> ProofKind | None:
    """What the method's radii are about; None if it samples no noise."""
    return SAMPLING_METHODS[method][1] if method in SAMPLING_METHODS else None
