"""Read a VNN-LIB file: `declare-const`, and `assert` over `<=`, `>=`, `and` and `or`."""

import codecs
import gzip
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, product
from typing import NamedTuple

from certmark_core.data.messages import printable
from certmark_core.data.properties import Box, Case, Constraint, Property
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.properties import PropertyInfo

MAX_BYTES = 32 * 2**20
MAX_EXPRESSIONS = 1_000_000
MAX_NESTING = 32
MAX_CASES = 10_000
MAX_CASE_CONSTRAINTS = 2_000
# Once every `or` is multiplied out: comparisons over all cases, and inputs over all boxes.
MAX_COMPARISONS = 2_000_000

_COMMENT = re.compile(r";[^\n]*")
# A whole list with no list in it, or else one bracket or word.
_TOKEN = re.compile(r"(?:\(([^()]*+)\)|([()]|[^\s()]+))\s*")
_VARIABLE = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_NUMBER = re.compile(
    r"[-+]?(?:[0-9]{1,400}(?:\.[0-9]{0,1100})?|\.[0-9]{1,1100})(?:[eE][-+]?[0-9]{1,4})?"
)
_FLOAT32_MAX = Decimal((2**24 - 1) * 2**104)
# These say nothing about the property.
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_MOST_WORDS = 3
_SUPPORTED = (
    "Use `declare-const` for each X_i and Y_j, and `assert` with `<=`, `>=`, `and` and `or`. "
    "Compare an input with a number, and an output with a number or another output."
)


@dataclass(slots=True)
class _List:
    """What stands in one pair of brackets, which opens `at` this place in the text."""

    at: int
    items: list["_List | str"]


class _Bound(NamedTuple):
    input: int
    is_upper: bool
    number: Decimal


_Comparison = _Bound | Constraint
# An `or` of `and`s.
_Choices = list[Sequence[_Comparison]]


def read_property(files: Sequence[NamedFile]) -> Property:
    """The property in one file, which may be gzipped, or else an `InputError`."""
    if len(files) != 1:
        cause = f"A property is one VNN-LIB file, and this upload has {len(files)}."
        raise InputError("bad_property", cause, "Upload each property by itself.")
    return _Reader(_text_of(files[0])).read()


def _text_of(file: NamedFile) -> str:
    with file.open() as stream:
        is_gzipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        try:
            raw = (gzip.GzipFile(fileobj=stream) if is_gzipped else stream).read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            cause = "The property's gzip file is damaged or cut short."
            raise InputError("bad_property", cause, "Compress it again.") from error
    _require_within(len(raw), MAX_BYTES, "bytes of text")
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    _require_within(text.count("("), MAX_EXPRESSIONS, "expressions")
    return _COMMENT.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def _require_within(count: int, most: int, what: str) -> None:
    if count > most:
        cause = f"The property has more than {most:,} {what}, which is the limit."
        raise InputError("property_too_large", cause, "Split it into several properties.")


def _shown(item: "_List | str") -> str:
    return f"`{printable(item, 40)}`" if isinstance(item, str) else "an expression"


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._variables: dict[str, tuple[str, int]] = {}

    def read(self) -> Property:
        asserted, is_asked = [], False
        for command in self._commands():
            name, operands = self._parts(command)
            is_asked |= name in ("check-sat", "exit")
            if name == "assert" and is_asked:
                raise self._unsupported(command, "an `assert` after `check-sat` or `exit`")
            if name == "declare-const":
                self._declare(command, operands)
            elif name == "assert":
                if len(operands) != 1:
                    raise self._syntax_error(command.at, "`assert` takes one expression")
                asserted += self._factors(operands[0], command)
            elif name not in _IGNORED:
                raise self._unsupported(command, f"the command {_shown(name)}")
        common = [each for choices in asserted if len(choices) == 1 for each in choices[0]]
        cases = _multiplied([choices for choices in asserted if len(choices) > 1])
        return _grouped(self._count("X"), self._count("Y"), common, cases)

    def _commands(self) -> Iterator[_List]:
        opened: list[_List] = []
        for token in _TOKEN.finditer(self._text):
            (flat, word), at = token.groups(), token.start()
            if len(opened) == MAX_NESTING and token[0][0] == "(":
                _require_within(MAX_NESTING + 1, MAX_NESTING, "levels of nesting")
            if word == "(":
                opened.append(_List(at, []))
                continue
            if flat is not None:
                done = _List(at, [*flat.split(None, _MOST_WORDS)])
            elif not opened:
                found = "this `)` closes nothing" if word == ")" else f"{_shown(word)} needs a `(`"
                raise self._syntax_error(at, found)
            elif word == ")":
                done = opened.pop()
            else:
                if len(opened[-1].items) > _MOST_WORDS:
                    raise self._syntax_error(at, f"{_shown(word)} is not expected here")
                opened[-1].items.append(word)
                continue
            if not opened:
                yield done
            elif done.items[:1] in (["assert"], ["declare-const"]):
                break
            else:
                opened[-1].items.append(done)
        if opened:
            raise self._syntax_error(opened[0].at, "this `(` is never closed")

    def _parts(self, expression: _List) -> tuple[str, list[_List | str]]:
        if not expression.items or not isinstance(name := expression.items[0], str):
            raise self._syntax_error(expression.at, "a name must follow `(`")
        return name.lower(), expression.items[1:]

    def _declare(self, command: _List, operands: list[_List | str]) -> None:
        if len(operands) != 2 or not isinstance(name := operands[0], str):
            raise self._syntax_error(command.at, "`declare-const` takes a name and `Real`")
        if (match := _VARIABLE.fullmatch(name.upper())) is None:
            raise self._unsupported(command, f"the name {_shown(name)}")
        if str(operands[1]).lower() != "real":
            raise self._unsupported(command, f"{_shown(operands[1])} as a type")
        if match[0] in self._variables:
            raise self._syntax_error(command.at, f"{name} is declared twice")
        self._variables[match[0]] = match[1], int(match[2])

    def _count(self, letter: str) -> int:
        count = sum(each == letter for each, _ in self._variables.values())
        for name in (f"{letter}_{at}" for at in range(max(count, 1))):
            if name not in self._variables:
                remedy = "Declare the inputs as X_0, X_1, … and the outputs as Y_0, Y_1, …."
                raise InputError("bad_property", f"The property does not declare {name}.", remedy)
        return count

    def _factors(self, expression: _List | str, within: _List) -> list[_Choices]:
        """The expression as an `and` of these."""
        if isinstance(expression, str):
            raise self._syntax_error(within.at, f"{_shown(expression)} is not a comparison")
        name, operands = self._parts(expression)
        if name in ("<=", ">="):
            if len(operands) != 2:
                raise self._syntax_error(expression.at, f"`{name}` takes two values")
            small, large = operands if name == "<=" else operands[::-1]
            return [[(self._comparison(small, large, expression),)]]
        if name not in ("and", "or"):
            raise self._unsupported(expression, f"the operator {_shown(name)}")
        if not operands:
            raise self._syntax_error(expression.at, f"`{name}` has nothing to join")
        if name == "and":
            return [factor for each in operands for factor in self._factors(each, expression)]
        choices, size = _Choices(), 0
        for each in operands:
            choices += (more := _multiplied(self._factors(each, expression)))
            _require_few(len(choices), size := size + sum(map(len, more)))
        return [choices]

    def _comparison(self, first: _List | str, second: _List | str, within: _List) -> _Comparison:
        small, large = self._value(first, within), self._value(second, within)
        if isinstance(small, tuple) and isinstance(large, tuple):
            if small[0] == large[0] == "Y":
                return Constraint(small[1], large[1])
            both = "two inputs" if small[0] == large[0] else "an input with an output"
            raise self._unsupported(within, f"a comparison of {both}")
        if isinstance(small, tuple) and isinstance(large, Decimal):
            at = small[1]
            return _Bound(at, True, large) if small[0] == "X" else Constraint(at, None, large)
        if isinstance(small, Decimal) and isinstance(large, tuple):
            at = large[1]
            return _Bound(at, False, small) if large[0] == "X" else Constraint(None, at, small)
        raise self._unsupported(within, "a comparison of two numbers")

    def _value(self, item: _List | str, within: _List) -> tuple[str, int] | Decimal:
        if isinstance(item, _List):
            name, operands = self._parts(item)
            is_negation = name == "-" and len(operands) == 1
            if is_negation and isinstance(number := self._value(operands[0], item), Decimal):
                return number.copy_negate()
            raise self._unsupported(item, f"arithmetic with {_shown(name)}")
        if variable := self._variables.get(item.upper()):
            return variable
        if not _NUMBER.fullmatch(item):
            found = f"{_shown(item)} is neither a decimal number nor a declared variable"
            raise self._syntax_error(within.at, found)
        if (number := Decimal(item)).copy_abs() > _FLOAT32_MAX:
            raise self._unsupported(within, f"{_shown(item)}, which is beyond float32")
        return number

    def _line(self, at: int) -> int:
        return self._text.count("\n", 0, at) + 1

    def _syntax_error(self, at: int, found: str) -> InputError:
        cause = f"The property has a syntax error on line {self._line(at)}: {found}."
        return InputError("bad_property", cause, "Correct that line of the VNN-LIB file.")

    def _unsupported(self, expression: _List, found: str) -> InputError:
        cause = f"The property uses what is not supported, on line {self._line(expression.at)}: "
        return InputError("unsupported_property", f"{cause}{found}.", _SUPPORTED)


def _require_few(cases: int, comparisons: int) -> None:
    _require_within(cases, MAX_CASES, "cases")
    _require_within(comparisons, MAX_COMPARISONS, "comparisons over all its cases")


def _multiplied(factors: Sequence[_Choices]) -> _Choices:
    """An `and` of `or`s as an `or` of `and`s. Its size is checked before it is made."""
    count, size = 1, 0
    for choices in factors:
        count, size = count * len(choices), size * len(choices) + count * sum(map(len, choices))
        _require_few(count, size)
    return [tuple(chain.from_iterable(chosen)) for chosen in product(*factors)]


def _grouped(inputs: int, outputs: int, common: Sequence[_Comparison], cases: _Choices) -> Property:
    """`common` belongs to every one of the `cases`."""
    shared = tuple(dict.fromkeys(each for each in common if isinstance(each, Constraint)))
    _require_few(len(cases), len(cases) * len(shared) + sum(map(len, cases)))
    by_bounds: dict[frozenset[_Bound], list[Case]] = {}
    for case in cases:
        constraints = (*shared, *(each for each in case if isinstance(each, Constraint)))
        _require_within(len(constraints), MAX_CASE_CONSTRAINTS, "constraints on outputs in a case")
        if not constraints:
            cause = "The property has a case that says nothing about the outputs."
            remedy = "Assert what must not happen to the Y_j. The file may be cut short."
            raise InputError("bad_property", cause, remedy)
        bounds = frozenset(each for each in case if isinstance(each, _Bound))
        by_bounds.setdefault(bounds, []).append(constraints)
    _require_within(len(by_bounds) * inputs, MAX_COMPARISONS, "inputs over all its boxes")
    whole = [Decimal(-math.inf)] * inputs, [Decimal(math.inf)] * inputs
    widest = _narrowed(*whole, (each for each in common if isinstance(each, _Bound)))
    boxes = []
    for bounds, listed in by_bounds.items():
        lower, upper = _narrowed(*widest, bounds)
        _require_box(lower, upper)
        step = MAX_CASE_CONSTRAINTS // max(map(len, listed))
        boxes += [Box(lower, upper, listed[at : at + step]) for at in range(0, len(listed), step)]
    info = PropertyInfo(inputs=inputs, outputs=outputs, boxes=len(by_bounds), cases=len(cases))
    return Property(info, boxes)


def _narrowed(
    lower: list[Decimal], upper: list[Decimal], bounds: Iterable[_Bound]
) -> tuple[list[Decimal], list[Decimal]]:
    lower, upper = lower.copy(), upper.copy()
    for at, is_upper, number in bounds:
        if is_upper:
            upper[at] = min(upper[at], number)
        else:
            lower[at] = max(lower[at], number)
    return lower, upper


def _require_box(lower: Sequence[Decimal], upper: Sequence[Decimal]) -> None:
    for at, (low, high) in enumerate(zip(lower, upper, strict=True)):
        if low.is_infinite() or high.is_infinite():
            cause = (
                f"X_{at} is unbounded: it has no {'lower' if low.is_infinite() else 'upper'} bound."
            )
            raise InputError(
                "unbounded_input", cause, "Bound every input on both sides, in every case."
            )
        if low > high:
            cause = f"The box is empty: X_{at} must be at least {low:.17g} and at most {high:.17g}."
            raise InputError("empty_box", cause, "Correct its bounds.")
