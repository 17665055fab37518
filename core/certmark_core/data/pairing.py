"""Which of several named arrays are the inputs, and which the labels."""

import re
from collections import defaultdict
from collections.abc import Sequence

from certmark_core.data.array_files import read_header
from certmark_core.data.members import Member
from certmark_core.data.messages import listed, quoted
from certmark_core.data.report import Report
from certmark_core.data.splits import choose_split, split_words, unknown_split, words
from certmark_core.schemas.errors import InputError

# A name's role comes from the first of these that it holds, so `data_y` is labels.
_ROLES = (
    ("y", {"y", "label", "labels", "target", "targets"}),
    ("x", {"x", "image", "images", "img", "imgs", "input", "inputs", "features", "triggers"}),
    ("x", {"data", "samples"}),
)
_ENDING = re.compile(r"\.npy$|[-._]idx\d[-._]\w+$|\.idx$", re.IGNORECASE)


def pair_arrays(
    arrays: Sequence[Member], split: str | None, report: Report
) -> tuple[Member, Member]:
    """The inputs and the labels. Arrays belong together when their names differ only in role."""
    parts: dict[str, dict[str, list[Member]]] = defaultdict(lambda: {"x": [], "y": []})
    for array in arrays:
        if role := _role(array):
            parts[role[1]][role[0]].append(array)
    whole = {name: part for name, part in parts.items() if part["x"] and part["y"]}
    if whole:
        part = whole["" if "" in whole and split is None else choose_split(whole, split, report)]
        pair = _only(part["x"], "x"), _only(part["y"], "y")
    else:
        pair = _lone_pair(arrays, report)
        if split is not None and not set(words(split)) & split_words(pair[0].name):
            raise unknown_split(split, [])
    report.skipped("ignored_arrays", "other arrays", [a.name for a in arrays if a not in pair])
    return pair


def _role(array: Member) -> tuple[str, str] | None:
    """`x` or `y`, and the rest of the name: `mnist/train-labels` gives `y` and `mnist_train`."""
    folder, _, name = _ENDING.sub("", array.name).rpartition("/")
    own = words(name)
    if {"name", "names"} & set(own):
        return None
    for role, marks in _ROLES:
        if marks & set(own):
            rest = [word for word in own if word not in marks and word != "data"]
            return role, "_".join([*words(folder), *rest])
    return None


def _only(arrays: Sequence[Member], usual: str) -> Member:
    exact = [a for a in arrays if _ENDING.sub("", a.name).rpartition("/")[2].lower() == usual]
    if len(exact or arrays) != 1:
        raise _unclear(arrays)
    return (exact or arrays)[0]


def _lone_pair(arrays: Sequence[Member], report: Report) -> tuple[Member, Member]:
    """Two arrays whose names do not pair up, such as `arr_0` and `arr_1`."""
    if len(arrays) != 2:
        raise _unclear(arrays)
    first, second = arrays
    if len(split_words(first.name) ^ split_words(second.name)) > 1:
        raise _unclear(arrays)
    roles = {array: role[0] for array in arrays if (role := _role(array))}
    pairs = [
        (x, y)
        for x, y in ((first, second), (second, first))
        if roles.get(x) != "y"
        and roles.get(y) != "x"
        and (roles.get(y) == "y" or (not roles and _is_list_for(y, x)))
    ]
    if len(pairs) != 1:
        raise _unclear(arrays)
    x, y = pairs[0]
    report.repair(
        "arrays_paired", f"Read {quoted(x.name)} as inputs and {quoted(y.name)} as labels."
    )
    return x, y


def _is_list_for(labels: Member, inputs: Member) -> bool:
    """Whether shapes alone tell them apart: class numbers or one-hot rows beside larger inputs."""
    return len(read_header(labels).shape) < min(3, len(read_header(inputs).shape))


def _unclear(arrays: Sequence[Member]) -> InputError:
    names = listed([array.name for array in arrays])
    return InputError(
        "unclear_arrays",
        f"The only array is {names}, and a data set needs inputs and labels."
        if len(arrays) == 1
        else f"It is not clear which of {names} are the inputs and which their labels.",
        "Save them with `np.savez(file, x=inputs, y=labels)`, or upload `x.npy` and `y.npy`.",
    )
