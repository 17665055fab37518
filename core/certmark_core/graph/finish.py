"""SHIM"""

from certmark_core.graph.batching import batched_graph as finish
