"""SHIM"""

from certmark_core.models.aten.lowering import LOWERINGS
