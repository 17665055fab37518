"""SHIM"""

from certmark_core.graph.interpreter import ShrinkingBatches as Halving
