"""SHIM"""

from certmark_core.watermark.cited_certificate import certified_ball
from certmark_core.watermark.cited_certificate import require_same_reading
from certmark_core.watermark.cited_certificate import require_same_triggers
