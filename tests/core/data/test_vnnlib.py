import gzip
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from certmark_core.data import vnnlib as reader
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support.properties import box, vnnlib

UNIT = box((0, 1), (0, 1))
PLAIN = vnnlib(2, 2, box(("0.1", "0.3"), ("-2.5e-1", 1)), "(or (>= Y_0 Y_1) (<= Y_1 -0.7))")


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "p"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader.read_property([NamedFile("p.vnnlib", path)])

    return read


def test_a_proof_gets_the_least_larger_box_and_a_counterexample_the_largest_smaller_one(read):
    ends = ["0.1", "0.3", "0.5", "0.50000000000000000000000000000000001", "-1e-50", "1e-400"]
    [only] = read(vnnlib(6, 1, box(*((each, each) for each in ends)), "(<= Y_0 0)")).boxes
    assert only.inner[0].dtype == np.float32
    for below, above in (only.outer, only.inner[::-1]):
        for low, exact, high in zip(below, map(Fraction, ends), above, strict=True):
            assert Fraction(float(low)) <= exact <= Fraction(float(high))
            assert high == (low if exact == 0.5 else np.nextafter(low, high + 1))


@pytest.mark.parametrize(("operator", "sign"), [("<=", 1), (">=", -1)])
@pytest.mark.parametrize("number", ["0.1", "0.3"])
def test_a_threshold_grows_for_a_proof_and_is_exact_for_a_replay(read, operator, sign, number):
    [only] = read(vnnlib(2, 1, UNIT, f"({operator} Y_0 {number})")).boxes
    C, [d], _ = only.rows(1)
    assert C.tolist() == [[sign]]
    assert Fraction(np.nextafter(d, -1)) < sign * Fraction(number) < Fraction(d)
    assert not only.is_met([float(sign * d)])
    assert only.is_met([float(sign * np.nextafter(d, -1))])
    assert not only.is_met([np.nan])


def test_cases_are_the_assertions_multiplied_out_and_grouped_by_box(read):
    asked = read(
        vnnlib(
            2,
            3,
            UNIT,
            "(or (<= X_0 0.25) (and (>= X_0 0.75) (or (<= Y_2 0) (>= 0.5 X_1))))",
            "(or (<= Y_0 Y_1) (and (>= Y_1 1) (<= (- 1) Y_2)))",
            "(<= Y_0 1)",
        )
    )
    assert (asked.info.boxes, asked.info.cases) == (3, 6)
    for x, y in product(product([0, 0.5, 0.75, 2], repeat=2), product([-2, 0, 1, 2], repeat=3)):
        expected = max(x) <= 1 and (x[0] <= 0.25 or (x[0] >= 0.75 and (y[2] <= 0 or x[1] <= 0.5)))
        expected = expected and (y[0] <= y[1] or (y[1] >= 1 and y[2] >= -1)) and y[0] <= 1
        holding = [b for b in asked.boxes if ((b.outer[0] <= x) & (x <= b.outer[1])).all()]
        assert any(b.is_met(y) for b in holding) == expected
        rows = [b.rows(3) for b in holding]
        assert any((C @ y <= d)[case == n].all() for C, d, case in rows for n in case) == expected


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(PLAIN.encode()),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-8-sig"),
        f"; caf\xe9 (\n{PLAIN}".encode("latin-1"),
        PLAIN.replace("\n", " ; note\r"),
        PLAIN.replace("\n", "\r\n\r\n").replace(" ", "\t \N{NBSP}"),
        PLAIN.lower(),
        PLAIN.upper(),
        f"(set-logic QF_LRA){PLAIN.replace('-0.7', '(- .70)')}(check-sat)",
    ],
    ids=range(9),
)
def test_other_ways_to_save_a_file_read_alike(read, content):
    assert read(content) == read(PLAIN)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("(assert (<= Y_0 1)", "bad_property", "never closed"),
        ("(assert (<= Y_0 1)))", "bad_property", "closes nothing"),
        ("assert (<= Y_0 1)", "bad_property", "needs a `(`"),
        ("(assert (<= Y_0 0,5))", "bad_property", "`0,5`"),
        ("(assert (<= Y_0 nan))", "bad_property", "`nan`"),
        ("(assert (<= Y_7 1))", "bad_property", "`Y_7`"),
        ("(assert (<= Y_0 1 2 3))", "bad_property", "two values"),
        ("(assert (or))", "bad_property", "nothing to join"),
        ("(assert ())", "bad_property", "a name"),
        ("(declare-const X_0 Real)", "bad_property", "twice"),
        ("(declare-const X_2 Int)", "unsupported_property", "`Int`"),
        ("(assert (<= X_0 Y_0))", "unsupported_property", "an input with an output"),
        ("(assert (<= X_0 X_1))", "unsupported_property", "two inputs"),
        ("(assert (< Y_0 1))", "unsupported_property", "`<`"),
        ("(assert (<= (+ Y_0 Y_1) 1))", "unsupported_property", "`+`"),
        ("(assert (<= Y_0 1e39))", "unsupported_property", "float32"),
    ],
)
def test_a_mistake_names_its_line(read, line, code, words):
    with pytest.raises(InputError, match="on line 8:") as refusal:
        read(f"{PLAIN}; a comment (\n{line}\n(assert (<= Y_0 2))\n")
    assert refusal.value.code == code
    assert words in str(refusal.value)


def either(count):
    return f"(or {' '.join(f'(<= Y_0 {n})' for n in range(count))})"


REFUSED = {
    "does not declare X_0": "",
    "does not declare X_1": PLAIN.replace("X_1", "X_2"),
    "X_1 is unbounded": vnnlib(2, 1, "(or (<= X_1 1) (>= X_1 0))", box((0, 1)), "(<= Y_0 0)"),
    "box is empty": vnnlib(1, 1, box(("0.10000000000000000001", "0.1")), "(<= Y_0 0)"),
    "nothing about the outputs": vnnlib(2, 1, UNIT),
    "damaged": gzip.compress(PLAIN.encode())[:-12],
    "10,000 cases": vnnlib(2, 1, UNIT, *[either(2)] * 200),
    "32 levels": vnnlib(2, 1, UNIT, "(and " * 5000 + either(1) + ")" * 5000),
    "2,000 constraints": vnnlib(2, 1, UNIT, either(2001).replace("or", "and")),
    "expressions": "()" * (reader.MAX_EXPRESSIONS + 1),
    "bytes of text": gzip.compress(b" " * 2**20) * 1000,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_posed_is_refused(read, words):
    with pytest.raises(InputError, match=words):
        read(REFUSED[words])


def test_a_box_with_very_many_cases_is_posed_in_parts(read):
    asked = read(vnnlib(2, 1, UNIT, either(4500)))
    assert (asked.info.boxes, len(asked.boxes)) == (1, 3)
    assert [case[0].number for each in asked.boxes for case in each.cases] == list(range(4500))
