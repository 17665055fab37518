"""SHIM"""

from certmark_core.graph.hits import batch_size
from certmark_core.graph.hits import count_hits
from certmark_core.graph.hits import margin_of
from certmark_core.graph.hits import margins
from certmark_core.graph.hits import scores
