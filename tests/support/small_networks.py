"""Small random graphs that, between them, use every operator that linear bounds support."""

import math

import torch

from certmark_core.bounds.linear.backward import unit_rows
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.interpreter import logits

CLASSES = 4


class Builder:
    def __init__(self, seed, input_shape):
        self.generator = torch.Generator().manual_seed(seed)
        self.input_shape, self.nodes, self.weights = input_shape, [], {}

    def tensor(self, *shape, scale=1.0, positive=False):
        drawn = torch.randn(shape, generator=self.generator) * scale
        self.weights[f"w{len(self.weights)}"] = drawn.abs() + 0.5 if positive else drawn
        return f"w{len(self.weights) - 1}"

    def op(self, op, *inputs, **attrs):
        self.nodes.append(Node(f"%{len(self.nodes)}", op, inputs, attrs))
        return self.nodes[-1].name

    def graph(self):
        return Graph(tuple(self.nodes), self.input_shape, CLASSES, self.weights)

    def shape(self, name):
        if name == INPUT:
            return self.input_shape
        probe = Node("%probe", "mul", (name, "%one"))
        graph = Graph((*self.nodes, probe), self.input_shape, 1, self.weights)
        return logits(graph, torch.zeros(1, *self.input_shape), {"%one": torch.ones(())}).shape[1:]

    def linear(self, x, width):
        size = self.shape(x)[-1]
        weight = self.tensor(width, size, scale=1.5 / math.sqrt(size))
        return self.op("linear", x, weight, self.tensor(width, scale=0.2))

    def conv(self, x, channels, kernel, stride=1, padding=0, dilation=1, groups=1):
        before, *space = self.shape(x)
        kernel, stride, padding, dilation = (
            [each] * len(space) if isinstance(each, int) else each
            for each in (kernel, stride, padding, dilation)
        )
        scale = 1.5 / math.sqrt(before // groups * math.prod(kernel))
        weight = self.tensor(channels, before // groups, *kernel, scale=scale)
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return self.op("convolution", x, weight, self.tensor(channels, scale=0.2), **attrs)

    def batch_norm(self, x):
        size = self.shape(x)[0]
        tensors = [self.tensor(size), self.tensor(size, scale=0.2), self.tensor(size, scale=0.2)]
        variance = self.tensor(size, positive=True)
        return self.op("batch_norm", x, *tensors, variance, eps=1e-5, momentum=0.1)

    def flat(self, x):
        return self.op("reshape", x, shape=[-1, math.prod(self.shape(x))])

    def head(self, x):
        self.linear(self.flat(x), CLASSES)
        return self.graph()


def dense(seed, activation="relu", *, inputs=5, widths=(8, 7, 6), **attrs):
    b, x = Builder(seed, (inputs,)), INPUT
    for width in widths:
        x = b.op(activation, b.linear(x, width), **attrs)
    b.linear(x, CLASSES)
    return b.graph()


def convolutional(seed):
    b = Builder(seed, (2, 13, 12))
    x = b.op("div", b.op("sub", INPUT, b.tensor(2, 1, 1)), b.tensor(2, 1, 1, positive=True))
    x = b.op("relu", b.conv(x, 4, [3, 2], stride=[2, 1], padding=[1, 0]))
    x = b.batch_norm(b.conv(b.conv(x, 4, 3, padding=1), 4, 2, dilation=[1, 2], padding=1, groups=2))
    x = b.op("relu", b.conv(b.op("relu", x), 3, 3, stride=2, padding=1))
    return b.head(b.op("relu", b.linear(b.flat(x), 6)))


def residual(seed):
    b = Builder(seed, (1, 12, 12))
    x = b.op("relu", b.conv(INPUT, 2, 3, padding=1))
    branch = b.conv(b.op("relu", b.conv(x, 2, 3, stride=2, padding=1)), 2, 3, padding=1)
    x = b.op("relu", b.op("add", b.batch_norm(branch), b.conv(x, 2, 1, stride=2)))
    short = b.op("slice", x, dim=2, start=0, end=None, step=2)
    short = b.op("slice", short, dim=3, start=0, end=None, step=2)
    short = b.op("pad", short, pad=[0, 0, 0, 0, 1, 1], value=0.0)
    x = b.op("relu", b.op("sub", b.conv(x, 4, 3, stride=2, padding=1), short))
    return b.head(b.op("adaptive_avg_pool2d", x, output_size=[2, 2]))


def pooled(seed):
    b = Builder(seed, (1, 9, 9))
    x = b.op("relu", b.conv(INPUT, 3, 3, padding=1))
    x = b.op("max_pool2d", x, kernel_size=[3, 2], stride=[2, 2], padding=[1, 0], ceil_mode=True)
    x = b.op("max_pool2d", b.conv(x, 3, 2, padding=1), kernel_size=[2, 2], stride=[1, 1])
    x = b.op("avg_pool2d", b.op("tanh", x), kernel_size=[2, 2], stride=[2, 2], padding=[1, 1])
    return b.head(b.op("relu", x))


def exported(seed):
    """What exporters leave behind: layouts, scalings, joins and computed weights."""
    b = Builder(seed, (5, 5, 2))
    x = b.op("pad", b.op("permute", INPUT, dims=[0, 3, 1, 2]), pad=[1, 0, 0, 1], value=0.375)
    x = b.op("relu", b.op("mul", b.tensor(3, 5, 5), b.conv(x, 3, 2)))
    x = b.op("add", x, b.op("mean", x, dim=[2, 3], keepdim=True))
    b.weights["order"] = torch.tensor([2, 0, 2])
    x = b.op("reshape", b.op("index_select", x, "order", dim=1), shape=[-1, 3, 25])
    x = b.op("sigmoid", b.conv(x, 2, 4, stride=3))
    x = b.op("cat", b.op("expand_batch", b.tensor(1, 1, 8), INPUT), x, dim=1)
    x = b.op("matmul", b.tensor(2, 3), b.op("sub", b.tensor(8), x))
    x = b.op("expand", b.op("sum", b.op("relu", x), dim=[1], keepdim=True), shape=[-1, 2, 8])
    weight = b.op("permute", b.op("erf", b.tensor(16, CLASSES)), dims=[1, 0])
    b.op("add", b.op("linear", b.flat(x), weight, None), b.tensor(CLASSES))
    return b.graph()


NETWORKS = {
    "relu": dense,
    "sigmoid": lambda seed: dense(seed, "sigmoid"),
    "tanh": lambda seed: dense(seed, "tanh"),
    "leaky_relu": lambda seed: dense(seed, "leaky_relu", negative_slope=0.2),
    "clamp": lambda seed: dense(seed, "clamp", min=-0.25, max=0.5),
    "convolutional": convolutional,
    "residual": residual,
    "pooled": pooled,
    "exported": exported,
}


def examples(graph, count, seed=0):
    """Inputs in [0, 1], many features at an end of it, labelled as the graph labels them."""
    generator = torch.Generator().manual_seed(seed)
    x = (torch.rand(count, *graph.input_shape, generator=generator) * 1.4 - 0.2).clamp(0, 1)
    return x, logits(graph.to("cpu"), x).argmax(1)


def margins_at(graph, points, labels):
    """The label's logit less each other one in rising order, as (N, classes − 1)."""
    scores = logits(graph, points)
    others = torch.arange(graph.classes) != labels[:, None]
    return (scores.gather(1, labels[:, None]) - scores)[others].view(len(points), -1)


def dense_rows(*arguments):
    """`unit_rows` without windows, to check those against."""
    start, rows = unit_rows(*arguments)
    return start, rows.dense()
