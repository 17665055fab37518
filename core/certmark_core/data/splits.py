"""Choosing among a data set's parts, such as train and test. None is ever chosen unasked."""

import re
from collections.abc import Collection, Sequence

from certmark_core.data.members import Member, without_suffix
from certmark_core.data.messages import Report, listed, quoted
from certmark_core.schemas.errors import InputError

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **{name: name for name in ("dev", "eval", "holdout")},
}


def words(name: str) -> list[str]:
    """`X_train`, `trainX` and `x-training` each give `x` and `train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return [_SPLITS.get(word, word) for word in re.findall(r"[^\W_]+", spaced.casefold())]


def split_words(name: str) -> set[str]:
    return set(words(name)) & set(_SPLITS.values())


def is_split(name: str, wanted: str) -> bool:
    """Whether `name`, such as `mnist_test`, is a way of saying the split `wanted`."""
    return name == wanted or (bool(words(wanted)) and set(words(wanted)) <= set(words(name)))


def by_part_name(members: Sequence[Member]) -> dict[str, Member]:
    """A file's suffix is left out of its name, unless only that tells two apart."""
    parts = {without_suffix(member.name): member for member in members}
    return parts if len(parts) == len(members) else {member.name: member for member in members}


def choose_split(names: Collection[str], wanted: str | None, report: Report) -> str:
    """The one of `names` that the `split` option asks for. A lone name needs no option."""
    names = sorted(names)
    if wanted is None:
        if len(names) == 1:
            return names[0]
        raise InputError(
            "several_splits",
            f"The upload holds several parts: {listed(names)}.",
            "Set `split` to the one to read.",
        )
    found = (
        [name for name in names if name == wanted]
        or [name for name in names if words(name) == words(wanted)]
        or [name for name in names if is_split(name, wanted)]
    )
    if len(found) != 1:
        raise unknown_split(wanted, [name for name in names if name])
    if others := [name for name in names if name and name != found[0]]:
        report.repair("split_chosen", f"Read {quoted(found[0])}, and left out {listed(others)}.")
    return found[0]


def unknown_split(wanted: str, names: Collection[str]) -> InputError:
    return InputError(
        "unknown_split",
        f"`split` is {quoted(wanted)}, which does not name one part of the upload.",
        f"Set it to one of {listed(names)}." if len(names) > 1 else "Leave it out.",
    )
