"""SHIM"""

from certmark_core.models.read_model import read_model
