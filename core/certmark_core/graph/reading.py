"""SHIM"""

from certmark_core.graph.file_graph import EVALUATION_MODE
from certmark_core.graph.file_graph import PRECISION
from certmark_core.graph.file_graph import read_graph
from certmark_core.graph.file_graph import FileGraph as Reading
