"""SHIM"""

from certmark_core.data.read_dataset import read_dataset
