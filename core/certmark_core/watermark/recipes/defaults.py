"""SHIM"""

from certmark_core.watermark.embed_settings import choose_recipe
from certmark_core.watermark.embed_settings import choose_schedule
from certmark_core.watermark.embed_settings import is_paced
from certmark_core.watermark.embed_settings import is_shallow
from certmark_core.watermark.embed_settings import trigger_loss
