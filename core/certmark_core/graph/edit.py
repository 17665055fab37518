"""SHIM"""

from certmark_core.graph.graph import append
from certmark_core.graph.graph import prepend
