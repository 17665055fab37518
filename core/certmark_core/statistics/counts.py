"""SHIM"""

from certmark_core.statistics.confidence import Counts
