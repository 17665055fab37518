"""SHIM"""

from certmark_core.data.dataset import coverage, taken_rows
