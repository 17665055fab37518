"""SHIM"""

from certmark_core.watermark.schemes import default_count
from certmark_core.watermark.schemes import draw_labels
from certmark_core.watermark.schemes import secret
