"""SHIM"""

from certmark_core.robustness.input_warnings import warnings
