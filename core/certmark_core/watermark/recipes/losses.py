"""SHIM"""

from certmark_core.watermark.trigger_losses import LEAST_NOISE_SHARE
from certmark_core.watermark.trigger_losses import NOISE_SHARE
from certmark_core.watermark.trigger_losses import Embedding
