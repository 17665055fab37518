"""SHIM"""

from certmark_core.robustness import robust_recipes as defaults
