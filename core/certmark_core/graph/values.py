"""SHIM"""

from certmark_core.graph.operators import ELEMENTWISE
from certmark_core.graph.operators import RULES
