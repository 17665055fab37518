"""The software behind a signed statement."""

from functools import cache
from importlib.metadata import version


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("certmark", "torch", "numba", "numpy", "scipy")}
