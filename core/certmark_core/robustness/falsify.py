"""SHIM"""

from certmark_core.robustness.counterexamples import falsify
