"""Texts that PyTorch turns into Python. Those that run code here print a number."""

import contextlib
import io
import json

import pytest
import torch
from torch import nn

from certmark_core.graph.interpreter import logits
from support.pt2_files import (
    CONSTANTS,
    PROGRAM,
    Net,
    X,
    differs_in_pytorch,
    edited,
    exported,
    in_pytorch,
)

CODE = "print(6*7)"


def call_signature(program):
    return program["graph_module"]["module_call_graph"][0]["signature"]


def in_a_guard(program):
    program["guards_code"] = [f"not {CODE}"]


def in_a_formula(program):
    stride = {"as_expr": {"expr_str": f"Integer({CODE} or 1)", "hint": {"as_int": 1}}}
    program["graph_module"]["graph"]["tensor_values"]["relu"]["strides"][3] = stride


def in_a_keyword(program):
    signature = call_signature(program)
    version, tree = json.loads(signature["in_spec"])
    positional, keywords = tree["children_spec"]
    keywords["context"] = json.dumps([f"x' if {CODE} is None else '"])
    keywords["children_spec"], positional["children_spec"] = positional["children_spec"], []
    signature["in_spec"] = json.dumps([version, tree])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (in_a_guard, "input guard"),
        (in_a_formula, "size formula"),
    ],
)
def test_code_that_pytorch_would_run_is_refused(refusal, sound, capsys, edit, cause):
    doctored = edited(sound, PROGRAM, edit)

    assert cause in refusal(doctored)
    assert "42" not in capsys.readouterr().out
    with contextlib.suppress(Exception):
        in_pytorch(doctored)
    assert "42" in capsys.readouterr().out


def test_an_argument_that_is_not_an_identifier_is_refused(refusal, sound):
    doctored = edited(sound, PROGRAM, lambda d: call_signature(d).update(forward_arg_names=["x)"]))

    with pytest.raises(SyntaxError):
        in_pytorch(doctored)
    assert "cannot use the name x)" in refusal(doctored)


def test_code_in_the_name_of_a_keyword_argument_is_refused(refusal, sound):
    doctored = edited(sound, PROGRAM, in_a_keyword)

    assert CODE in torch.export.load(io.BytesIO(doctored)).module(check_guards=False).code
    assert "as code" in refusal(doctored)


@pytest.mark.parametrize(
    "guard",
    ["L['x'].zero_() is None", "L['x'].size()[0].real", "torch.seed()", "args[0]", "1 # 2", "1\n"],
)
def test_a_guard_that_is_more_than_arithmetic_is_refused(refusal, sound, guard):
    assert "input guard" in refusal(edited(sound, PROGRAM, lambda d: d.update(guards_code=[guard])))


def test_a_layout_that_imports_a_module_is_refused(refusal, sound):
    def plant(program):
        context = json.dumps([{"__enum__": True, "fqn": "no_such_module:Kind", "name": "A"}])
        tree = {"type": "builtins.dict", "context": context, "children_spec": []}
        call_signature(program)["out_spec"] = json.dumps([1, tree])

    doctored = edited(sound, PROGRAM, plant)

    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        in_pytorch(doctored)
    assert "module to import" in refusal(doctored)


class Shifted(Net):
    def __init__(self):
        super().__init__()
        self.shift = torch.rand(4)

    def forward(self, x):
        return super().forward(x) + self.shift


def renamed(content, names):
    def in_config(document):
        document["config"] = {names[name]: entry for name, entry in document["config"].items()}

    def in_program(program):
        for spec in program["graph_module"]["signature"]["input_specs"]:
            if constant := spec.get("tensor_constant"):
                constant["tensor_constant_name"] = names[constant["tensor_constant_name"]]

    return edited(edited(content, CONSTANTS, in_config), PROGRAM, in_program)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [("a@1.k", "a.k"), ("ﬁ", "fi"), (r"\x61", "a"), ('a" and "b', "b")],
)
def test_names_that_lead_pytorch_to_another_tensor_are_refused(refusal, scale, shift):
    original = exported(Shifted().eval())
    doctored = renamed(original, {"scale": scale, "shift": shift})

    assert differs_in_pytorch(doctored, original)
    assert scale in refusal(doctored)


@pytest.mark.parametrize("scale", ["shift.data", "graph.owning_module.shift", "conv._modules.k"])
def test_names_that_pass_through_other_attributes_are_refused(refusal, scale):
    doctored = renamed(exported(Shifted().eval()), {"scale": scale, "shift": "shift"})

    assert scale in refusal(doctored)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"a-b c": nn.Conv2d(3, 4, 3, 2), "tête": nn.Linear(4, 2)})

    def forward(self, input, flag=True, mode="a b", *, nothing=None):
        x = nn.functional.max_pool2d(self.layers["a-b c"](input), 2, ceil_mode=True)
        x = x.reshape(x.shape[0], 4, x.shape[2] * x.shape[3]).mean(2)
        return {"logits": self.layers["tête"](x)}


@pytest.mark.parametrize("strict", [False, True])
def test_the_guards_formulas_and_names_of_real_exports_are_read(read, strict):
    module, x, auto = Unusual().eval(), torch.rand(2, 3, 16, 16), torch.export.Dim.AUTO
    shapes = ({0: auto, 2: auto, 3: auto}, None, None, None)
    program = torch.export.export(
        module, (x, True, "a b"), {"nothing": None}, dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, content := io.BytesIO())

    assert b".size()[2]) // 2" in content.getvalue()
    model = read(content.getvalue(), (3, 16, 16))
    torch.testing.assert_close(logits(model.graph, x), module(x)["logits"])


def test_a_model_saved_by_mlflow_is_read(read, tmp_path):
    import mlflow.pytorch

    mlflow.pytorch.save_model(
        Net().eval(),
        tmp_path / "saved",
        input_example=X.numpy(),
        serialization_format="pt2",
        pip_requirements=[],
    )

    model = read((tmp_path / "saved" / "data" / "model.pt2").read_bytes())
    torch.testing.assert_close(logits(model.graph, X), Net().eval()(X))
