"""Programs for which PyTorch's result hangs on how a value lies in memory."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certmark_core.graph.hits import scores
from certmark_core.models.pt2 import pt2_model
from support.pt2_files import exported

CODE = "unsupported_operator"
X = torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
LAST = X.contiguous(memory_format=torch.channels_last)


class Attending(nn.Module):
    def __init__(self, query):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.conv, self.out = query, nn.Conv2d(3, 8, 2), nn.Linear(16, 3)
        self.register_buffer("repeating", torch.randn(4, 1, 1, 8).expand(-1, -1, 2, -1))

    def forward(self, x):
        features = self.conv(x)
        tokens = features.flatten(2).transpose(1, 2).contiguous()[:, None]
        attended = F.scaled_dot_product_attention(self.query(self, features), tokens, tokens)
        return self.out(attended.flatten(1))


def pooled(_, features):
    return F.avg_pool2d(features, 3).permute(0, 2, 3, 1).expand(-1, -1, 2, -1)


def loaded(content):
    return torch.export.load(io.BytesIO(content)).module()


@pytest.mark.parametrize(
    "query",
    [
        pooled,
        lambda self, features: pooled(self, features).reshape(-1, 1, 2, 8),
        lambda self, _: self.repeating,
    ],
)
def test_a_query_that_may_be_expanded_is_refused_in_any_layout(refusal, query):
    content = exported(Attending(query).eval(), LAST)

    assert "a query that may be expanded (first call `.clone(" in refusal(content, CODE)


def test_the_remedy_for_such_a_query_works(read):
    def cloned(self, features):
        return pooled(self, features).clone(memory_format=torch.contiguous_format)

    content = exported(Attending(cloned).eval(), LAST)

    for x in (X, LAST):
        torch.testing.assert_close(scores(read(content).graph, X), loaded(content)(x).detach())


class Copying(nn.Linear):
    """Two elements of its buffer are one number, and `copy` gives a result with those strides."""

    def __init__(self, after):
        super().__init__(4, 2)
        self.after = after
        self.register_buffer("scratch", torch.zeros(3).unfold(0, 2, 1)[None])

    def forward(self, x):
        copied = torch.ops.aten.copy(self.scratch, self.after(x)[:, 0, :2, :2])
        return super().forward(copied.flatten(1))


@pytest.mark.parametrize("after", [lambda x: x, lambda x: (x - 2).relu()])
def test_a_tensor_that_overlaps_itself_is_refused_by_rule_and_by_trial(refusal, monkeypatch, after):
    module, x = Copying(after).eval(), 9 * X[:1]
    plain = F.linear(after(x)[:, 0, :2, :2].flatten(1), module.weight, module.bias)
    content = exported(module, x)

    assert not torch.allclose(loaded(content)(x), plain)
    assert "overlap themselves, so clone them: scratch" in refusal(content)
    monkeypatch.setattr(pt2_model, "overlaps_itself", lambda _: False)
    assert "copy.default with an operand whose layout in memory" in refusal(content, CODE)


class Shrinking(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("count", torch.zeros(1, 3, dtype=torch.int64))

    def forward(self, x):
        self.count.squeeze_(-2)
        return super().forward(x[:, 0, 0])


def test_a_stored_count_may_not_change_its_shape(refusal):
    module = loaded(content := exported(Shrinking().eval(), X))

    module(X)
    with pytest.raises(IndexError):
        module(X)
    assert "squeeze_.dim with a weight or buffer that it changes in place" in refusal(content, CODE)
