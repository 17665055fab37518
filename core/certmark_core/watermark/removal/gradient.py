"""SHIM"""

from certmark_core.watermark.removal_attacks import easiest_target
from certmark_core.watermark.removal_attacks import gradient_attack
