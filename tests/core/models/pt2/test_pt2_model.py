import random

import pytest
import torch
from torch import nn

from certmark_core.graph.interpreter import logits
from certmark_core.models.read_model import classifier
from certmark_core.schemas.errors import InputError
from support.pt2_files import PROGRAM, WEIGHTS, Net, X, edited, exported, in_pytorch


def codes(model):
    return {notice.code for notice in model.info.repairs}


def test_a_weight_used_twice_counts_once(read, sound):
    model, module = read(sound), Net().eval()

    torch.testing.assert_close(logits(model.graph, X), module(X))
    assert list(model.info.weights) == [name for name, _ in module.named_parameters()]
    assert model.info.dimension == sum(each.numel() for each in module.parameters())


def test_a_block_without_gradients_is_named(read):
    class Frozen(Net):
        def forward(self, x):
            with torch.no_grad():
                return super().forward(x)

    with pytest.raises(InputError) as caught:
        read(exported(Frozen().eval()))

    assert "torch.no_grad()" in str(caught.value)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_decomposed_program_is_read(read):
    model = read(exported(Net().eval(), decompose=True))

    torch.testing.assert_close(logits(model.graph, X), Net().eval()(X))


def test_training_mode_is_undone_and_reported(read):
    model = read(exported(Net().train()))

    torch.testing.assert_close(logits(model.graph, X), Net().eval()(X))
    assert "evaluation_mode" in codes(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_run_in_float32(read, dtype):
    module = Net().eval().to(dtype)

    model = read(exported(module, X[:2].to(dtype)))

    torch.testing.assert_close(logits(model.graph, X), module.float()(X))
    assert "precision_changed" in codes(model)


def test_channels_last_weights_are_read_by_their_strides(read):
    model = read(exported(Net().eval().to(memory_format=torch.channels_last)))

    assert torch.equal(model.graph.weights["conv.weight"], Net().conv.weight)


def test_a_final_softmax_is_removed(read):
    model = read(exported(Net(nn.LogSoftmax(1)).eval()))

    torch.testing.assert_close(logits(model.graph, X), Net().eval()(X))
    assert "softmax_removed" in codes(model)


def test_open_sizes_need_an_input_shape_within_their_range(read):
    side = torch.export.Dim("side", min=4, max=32)
    content = exported(Net().eval(), dynamic_shapes=({2: side, 3: side},))
    x = torch.rand(2, 3, 11, 11)

    torch.testing.assert_close(logits(read(content, (3, 11, 11)).graph, x), Net().eval()(x))
    for shape in (None, (3, 64, 64), (3, 8, 9), (1, 8, 8)):
        with pytest.raises(InputError, match="input_shape"):
            read(content, shape)


def test_a_batch_size_that_is_a_formula_is_refused(read):
    even = ({0: 2 * torch.export.Dim("half", min=1, max=64)},)
    content = exported(Net().eval(), X.repeat(2, 1, 1, 1), dynamic_shapes=even)

    assert in_pytorch(content, X.repeat(4, 1, 1, 1)).shape == (12, 4)
    with pytest.raises(InputError, match="batch size is a formula"):
        read(content)


class Remembering(Net):
    def forward(self, x):
        y = super().forward(x)
        self.norm.running_mean.add_(y.sum(0))
        return y


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(nn.Softmax(0)), "rest of its batch"),
        (Net(lambda x: (x, x + 1)), "2 outputs"),
        (Net(lambda x: x[:, :, None] * x[:, None]), r"shape \(1, 4, 4\)"),
        (Net(lambda x: x.sin().cos()), "cos.default, sin.default"),
        (Remembering(), "changes in place"),
    ],
)
def test_what_is_not_a_plain_classifier_is_refused(read, module, message):
    with pytest.raises(InputError, match=message):
        classifier(read(exported(module.eval())))


def test_nothing_in_the_file_is_run(read, sound, tmp_path):
    marker = tmp_path / "ran"
    source = f"open({str(marker)!r}, 'w')"
    pickled = f"cbuiltins\neval\n(V{source}\ntR.".encode()

    def plant(program):
        program["guards_code"] = [source]
        sizes = program["graph_module"]["graph"]["tensor_values"]["x"]["sizes"]
        sizes[0] = {"as_expr": {"expr_str": source, "hint": {"as_int": 2}}}

    for content in (edited(sound, "model.pt", pickled), edited(sound, PROGRAM, plant)):
        with pytest.raises(InputError, match=r"could run code|not plain arithmetic"):
            read(content)

    assert not marker.exists()


def bias(**changes):
    def edit(document):
        entry = document["config"]["conv.bias"]
        for key, value in changes.items():
            (entry if key in entry else entry["tensor_meta"])[key] = value

    return edit


def rename_bias(document):
    document["config"]["other"] = document["config"].pop("conv.bias")


def sizes(*numbers):
    return [{"as_int": number} for number in numbers]


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        (WEIGHTS, bias(use_pickle=True), r"conv\.bias is pickled"),
        (WEIGHTS, bias(sizes=sizes(10**5, 10**5), strides=sizes(0, 0)), "stored elements"),
        (WEIGHTS, bias(storage_offset={"as_int": 1}), "past the end"),
        (WEIGHTS, bias(path_name="../../../outside"), "not in a tensor's member"),
        (WEIGHTS, rename_bias, r"conv\.bias is missing"),
        ("weight_1", b"\xff" * 16, r"conv\.bias holds NaN"),
        (PROGRAM, lambda d: d["schema_version"].update(major=9), "schema 9"),
        (PROGRAM, lambda d: d["graph_module"]["graph"].update(nodes=[0] * 20_001), "operators"),
        (PROGRAM, lambda d: d.update(padding=[0] * 2_000_001), "values in its JSON"),
        (
            PROGRAM,
            lambda d: d["graph_module"]["graph"]["nodes"][0].update(target="torch.load"),
            r"not supported: torch\.load",
        ),
    ],
)
def test_a_bad_member_is_refused_with_its_cause(read, sound, member, edit, message):
    with pytest.raises(InputError, match=message):
        read(edited(sound, member, edit))


def test_damaged_bytes_give_a_refusal_or_the_same_model(read, sound):
    rng, expected, refused = random.Random(0), Net().eval()(X), 0
    for _ in range(300):
        content = bytearray(sound)
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 1, 8, len(content)])] = rng.randbytes(
            rng.choice([0, 1, 1])
        )
        try:
            model = read(bytes(content))
        except InputError as error:
            assert str(error).isprintable()  # noqa: PT017
            refused += 1
        else:
            torch.testing.assert_close(logits(model.graph, X), expected)
    assert 150 < refused < 300


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        if key not in ("metadata", "tensor_values", "module_call_graph"):
            yield tree, key
            yield from places(tree[key])


def test_damaged_json_gives_a_refusal_or_a_model_that_runs(read, sound, tmp_path):
    rng, outcomes = random.Random(0), set()

    def damage(document):
        parent, key = rng.choice(list(places(document)))
        parent[key] = rng.choice([None, -1, 0, 3, 2**62, 0.5, "x", "a\0", [], {}, [0, 0], True])

    for _ in range(400):
        try:
            model = read(edited(sound, rng.choice([PROGRAM, PROGRAM, WEIGHTS]), damage))
        except InputError as error:
            outcomes.add("refused" if str(error).isprintable() else str(error))
            continue
        model.save(tmp_path)
        alone = torch.cat([logits(model.graph, row[None]) for row in X])
        torch.testing.assert_close(logits(model.graph, X), alone)
        outcomes.add("read")
    assert outcomes == {"read", "refused"}
