"""SHIM"""

from certmark_core.graph.canonical import Widths
from certmark_core.graph.canonical import binary
from certmark_core.graph.canonical import scaled
from certmark_core.graph.canonical import matmul
from certmark_core.graph.canonical import linear
from certmark_core.graph.canonical import convolution
from certmark_core.graph.canonical import batch_norm
from certmark_core.graph.canonical import per_channel
from certmark_core.graph.canonical import reduce
from certmark_core.graph.canonical import clamp
from certmark_core.graph.canonical import hard_sigmoid
from certmark_core.graph.canonical import prelu
from certmark_core.graph.canonical import mish
from certmark_core.graph.canonical import l2_norm
from certmark_core.graph.canonical import attention
from certmark_core.graph.canonical import pool
