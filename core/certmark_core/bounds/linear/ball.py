"""SHIM"""

from certmark_core.bounds.regions import Ball, dual_exponent, length
