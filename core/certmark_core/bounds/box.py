"""SHIM"""

from certmark_core.bounds.regions import Box
