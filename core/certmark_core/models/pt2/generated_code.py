"""Check the texts of a `.pt2` file that PyTorch turns into Python code.

`torch.export.load(...).module()` evaluates size formulas, runs input guards, and pastes names
into the source of `forward`. We run none of it as code, so a file whose texts did more than an
export's would be one model to PyTorch and another to us. Only the forms that exports write pass.
"""

import json
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from torch import fx, nn

from certmark_core.data.messages import printable
from certmark_core.graph.refusals import MAX_NAME_LENGTH, require_within
from certmark_core.models.pt2.pt2_archive import unsupported

# A text is allowed if it is made of these tokens alone. None of them can reach another name.
_FORMULA_TOKENS = re.compile(
    r"Symbol\('[a-z]{1,8}\d{1,20}'(, [a-z_]{1,30}=(True|False)){0,30}\)"
    r"|Float\('[-+.e\d]{1,40}', precision=\d{1,3}\)"
    r"|\b(Integer|Rational|Add|Mul|Pow|Max|Min|Abs|Mod|floor|ceiling|Piecewise|ExprCondPair"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|And|Or|Not|Where|Identity"
    r"|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|PythonMod|ModularIndexing|PowByNatural|FloatPow"
    r"|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|[LR]Shift|OpaqueUnaryFn_sqrt"
    r"|IsNonOverlappingAndDenseIndicator)\("
    r"|\b(true|false|oo)\b|[-\d), ]",
    re.ASCII,
)
_GUARD_TOKENS = re.compile(
    r"(?<!\w)L(\['[\w .-]{1,200}'\]|\[\d{1,9}\]){1,20}"
    r"(\.(size|stride)\(\)\[\d\]|\.storage_offset\(\))?"
    r"|\b(math\.(floor|ceil|trunc|sqrt)|torch\.(sym_(max|min|int|float|not|ite)|_sym_sqrt)"
    r"|max|min|abs|round|int|float|IsNonOverlappingAndDenseIndicator"
    r"|cast_symbool_to_symint_guardless)\("
    r"|\b(and|or|not|if|else|True|False)\b"
    r"|\b[0-9]{1,30}(\.[0-9]{1,30})?(e[-+]?[0-9]{1,3})?\b|[<>=!]=|[-+*/%<>(), ]"
)
# The source of `forward` uses these, and an argument of the same name would hide them.
_GLOBAL_NAMES = {"self", "torch", "pytree", "fx_pytree", "inf", "nan"}
_SYMBOLIC_TABLES = ("sym_int_values", "sym_bool_values", "sym_float_values")


def require_plain_code(program: Any) -> None:
    """Check the formulas, the guards, and the layout and names of `forward`'s arguments."""
    module = program["graph_module"]
    for formula in set(_formulas(module["graph"])):
        if _FORMULA_TOKENS.sub("", formula):
            raise unsupported(f"The size formula {printable(formula)} is not plain arithmetic.")
    for guard in program.get("guards_code", []):
        if _GUARD_TOKENS.sub("", guard):
            raise unsupported(f"The input guard {printable(guard)} is not plain arithmetic.")
    for entry in module["module_call_graph"]:
        if signature := entry.get("signature"):
            for name in signature.get("forward_arg_names") or []:
                require_identifier(name)
            for layout in (signature["in_spec"], signature["out_spec"]):
                _require_plain_layout(layout)


def require_identifier(name: str) -> None:
    if not (name.isidentifier() and _is_normal(name)) or (
        keyword.iskeyword(name) or name in _GLOBAL_NAMES
    ):
        raise unsupported(f"PyTorch cannot use the name {printable(name)} for a value.")


def require_quotable(text: str) -> None:
    """PyTorch puts this text between quotes without escaping it."""
    if not text.isprintable() or re.search(r"""['"\\]""", text):
        raise unsupported(f"PyTorch would read part of the text {printable(text)} as code.")


def require_distinct_attributes(names: Collection[str]) -> None:
    """PyTorch makes each tensor's dotted name a path of attributes. Each must lead to its own."""
    at_top, below = _module_attributes()
    for name in names:
        require_within(len(name), MAX_NAME_LENGTH, "characters in a tensor's name")
        require_quotable(name)
        *owners, _ = parts = name.split(".")
        if (
            not all(_is_normal(part) for part in parts if part.isidentifier())
            # `layer@1` is a second call of `layer`, and is given the tensors of `layer`.
            or any(re.search(r"@\d+$", owner) for owner in owners)
            or any(owner in (below if depth else at_top) for depth, owner in enumerate(owners))
            or any(name[:at] in names for at, letter in enumerate(name) if letter == ".")
        ):
            raise unsupported(f"PyTorch would find something else under {printable(name)}.")


@cache
def _module_attributes() -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that PyTorch's loaded module, and each module inside it, already has."""
    top = {*dir(fx.GraphModule(nn.Module(), fx.Graph())), "range_constraints", "_guards_fn"}
    return frozenset(top), frozenset(dir(nn.Module()))


def _is_normal(identifier: str) -> bool:
    """Python reads an identifier in its normal form, in which `ﬁ` is `fi`."""
    return unicodedata.is_normalized("NFKC", identifier)


def _formulas(graph: Any) -> Iterator[str]:
    numbers = [number for table in _SYMBOLIC_TABLES for number in graph.get(table, {}).values()]
    for meta in graph["tensor_values"].values():
        numbers += [*meta["sizes"], *meta["strides"], meta["storage_offset"]]
    return (number["as_expr"]["expr_str"] for number in numbers if "as_expr" in number)


def _require_plain_layout(text: str) -> None:
    """A layout is a tree of the containers around the inputs or the outputs.

    A container's context holds its keys. An object there names a module that PyTorch imports,
    and the keys of keyword arguments are pasted into `forward`.
    """
    require_within(len(text), 2**16, "characters in the layout of its arguments")
    _, tree = json.loads(text)
    pending = [tree]
    while pending:
        node = pending.pop()
        pending += node["children_spec"]
        context = node["context"] or ""
        if not isinstance(context, str) or "{" in context:
            raise unsupported("The layout of the program's arguments names a module to import.")
        if node["type"] == "builtins.dict":
            for key in json.loads(context):
                require_quotable(str(key))
