"""SHIM"""

from certmark_core.training.loop import Checkpoint
