"""SAC (Guan et al. 2022): no mark, but a copy relates odd inputs to each other as its source does.

Chosen here: its CutMix variant, with 200 inputs whose halves come from two images. The paper ranks
suspects by their distance. To fit a table of shares, the figure is 1 − distance/threshold, at
least 0, where the threshold is the least distance of any independent model. So any figure above 0
is a detection.
"""

import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import scores
from experiments.rivals.bench import Bench, Test


def mark(bench: Bench) -> tuple[Graph, Test]:
    x = bench.examples(bench.train, 200)[0]
    half = x.shape[-1] // 2
    x[..., half:] = x[bench.secret(len(x)).argsort()][..., half:]

    def cosines(graph: Graph) -> Tensor:
        outputs = F.normalize(scores(graph, x).softmax(1))
        return outputs @ outputs.T

    def distance(suspect: Graph) -> float:
        return float((cosines(suspect) - cosines(bench.graph)).abs().mean())

    threshold = min(map(distance, bench.independent))
    return bench.graph, lambda suspect: max(0.0, 1 - distance(suspect) / threshold)
