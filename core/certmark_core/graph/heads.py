"""SHIM"""

from certmark_core.graph.hits import for_rounded_bounds
from certmark_core.graph.hits import to_beat
from certmark_core.graph.hits import with_head
