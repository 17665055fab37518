"""SHIM"""

from certmark_core.watermark.schemes import write_inputs
