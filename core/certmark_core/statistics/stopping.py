"""SHIM"""

from certmark_core.claims.watermark.figures import next_look
