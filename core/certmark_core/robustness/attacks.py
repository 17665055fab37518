"""SHIM"""

from certmark_core.robustness.input_attacks import confined
