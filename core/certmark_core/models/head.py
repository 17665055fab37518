"""SHIM"""

from certmark_core.models.fresh import with_new_head
