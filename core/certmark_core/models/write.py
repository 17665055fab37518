"""SHIM"""

from certmark_core.models.write_model import OLD_WEIGHTS, write_model
