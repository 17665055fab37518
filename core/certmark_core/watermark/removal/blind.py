"""SHIM"""

from certmark_core.watermark.removal_attacks import Compression
from certmark_core.watermark.removal_attacks import Distillation
from certmark_core.watermark.removal_attacks import pruned
from certmark_core.watermark.removal_attacks import quantized
