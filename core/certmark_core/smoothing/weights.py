"""SHIM"""

from certmark_core.smoothing.selection import Selection
