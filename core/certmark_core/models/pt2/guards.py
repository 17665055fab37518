"""The conditions on its input's sizes under which a `.pt2` program was exported.

The exporter took the branches that hold under them, and PyTorch refuses any other input. They are
Python text, which is parsed and worked out here, and never run.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from certmark_core.data.messages import printable, shape_text
from certmark_core.graph.refusals import require_within
from certmark_core.schemas.errors import InputError

_MOST_CHARACTERS = 1 << 20
_SIZE = re.compile(r"L(?:\[[^\]]*\])+\.size\(\)\[(\d)\]")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (max, min, abs, round, int, float)},
    **{f"math.{each.__name__}": each for each in (math.floor, math.ceil, math.trunc, math.sqrt)},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_int": int,
    "torch.sym_float": float,
    "torch.sym_not": operator.not_,
    "torch.sym_ite": lambda test, yes, no: yes if test else no,
    "torch._sym_sqrt": math.sqrt,
    "cast_symbool_to_symint_guardless": int,
}


def require_guards_hold(guards: Iterable[str], sizes: Sequence[int]) -> None:
    """`sizes` are the whole input's. Guards on its strides, or on other arguments, are left out."""
    require_within(sum(map(len, guards := list(guards))), _MOST_CHARACTERS, "characters of guards")
    for guard in guards:
        text = _SIZE.sub(lambda found: str(sizes[int(found[1])]), guard)
        if "L[" not in text and not _value(ast.parse(text.strip(), mode="eval").body):
            raise InputError(
                "wrong_input_shape",
                f"PyTorch does not run the program on an input of {shape_text(sizes)}, since it "
                f"was exported for {printable(guard)}.",
                "Give an `input_shape` that meets this, or export the model at the one you need.",
            )


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_value(left), _value(right))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_value(operand))
        case ast.BoolOp(op=op, values=values):
            return _OPERATORS[type(op)](map(_value, values))
        case ast.Compare(left=left, ops=ops, comparators=others):
            pairs = zip(ops, pairwise(map(_value, (left, *others))), strict=True)
            return all(_OPERATORS[type(op)](*pair) for op, pair in pairs)
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _value(body if _value(test) else otherwise)
        case ast.Call(func=function, args=arguments, keywords=[]):
            return _FUNCTIONS[ast.unparse(function)](*map(_value, arguments))
    raise ValueError("an input guard is not plain arithmetic")
