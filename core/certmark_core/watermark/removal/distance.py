"""SHIM"""

from certmark_core.watermark.cited_certificate import movement
