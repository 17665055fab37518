"""SHIM"""

from certmark_core.models.catalogue import architecture_named
