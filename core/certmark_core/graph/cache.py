"""SHIM"""

from certmark_core.graph.graph import load_graph
from certmark_core.graph.graph import save_graph
