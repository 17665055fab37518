"""Read a policy file. Each refusal names its line, and a misspelling the nearest valid word."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from certmark.gating.schema import (
    BareWord,
    Check,
    CheckExtras,
    DataSource,
    ModelSource,
    PolicyFields,
    Promotion,
)
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.errors import InputError, invalid_fields

S = TypeVar("S", bound=BaseModel)
Place = tuple[str | int, ...]

MAX_POLICY_BYTES = 64 << 10

_ID = re.compile("(dataset|property)_[0-9a-f]{28}")
_BY_SOURCE = ("dataset", "property")
_PATH = re.compile(r"[/\\]|\.[a-zA-Z]+$")
_REFUSED_FIELDS = {
    "model": ("A check names no `model`: the gate is given one.", "Remove the line."),
    "callback_url": ("The gate waits for its jobs, so it takes no callback.", "Remove the line."),
    "seed": ("A `seed` makes the job a replay, which proves nothing.", "Remove the line."),
    "sampler": ("A `sampler` belongs to a replay, which proves nothing.", "Remove the line."),
}


class _Mistake(Exception):
    def __init__(self, place: Place, cause: str, remedy: str) -> None:
        self.place, self.cause, self.remedy = place, cause, remedy


def read_policy(path: Path) -> tuple[PolicyFields, tuple[Check, ...]]:
    text = _text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        remedy = (
            "Put words in straight quotes, decimals after a point, and each field once. Text "
            "pasted from a page may hold no-break spaces, which must become plain ones."
        )
        raise InputError("bad_policy", f"{path} is not valid TOML: {error}.", remedy) from error
    try:
        if isinstance(document.get("check"), dict):
            raise _Mistake(("check",), "`check` is a list of tables.", "Head each with [[check]].")
        fields = _validated(PolicyFields, document, ())
        if not fields.check:
            raise _Mistake((), "It has no check, so anything would pass.", "Add a [[check]].")
        return fields, tuple(_check(fields, at, path.parent) for at in range(len(fields.check)))
    except _Mistake as mistake:
        line = f", line {_line_of(mistake.place, text)}" if mistake.place else ""
        raise InputError("bad_policy", f"{path}{line}: {mistake.cause}", mistake.remedy) from None


def _text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_POLICY_BYTES + 1)
    if len(content) > MAX_POLICY_BYTES:
        cause = f"{path} is over {MAX_POLICY_BYTES:,} bytes, the limit for a policy."
        raise InputError("bad_policy", cause, "Check that this is the policy, and not the model.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"{path} is not UTF-8 text, as TOML must be."
        raise InputError("bad_policy", cause, "Save it as UTF-8.") from error


def _check(policy: PolicyFields, index: int, folder: Path) -> Check:
    place, given = ("check", index), policy.check[index]
    kind = given.get("kind")
    if not isinstance(kind, str) or kind not in CERTIFICATES:
        if kind is None and (meant := _nearest("kind", given, cutoff=0.7)):
            raise _unknown_field((*place, meant), ["kind"])
        hint = _suggestion(kind, CERTIFICATES) if kind else ""
        cause = f"A check's `kind` is {' or '.join(CERTIFICATES)}."
        raise _Mistake((*place, "kind"), cause, hint or "Give one of them.")
    claim = CERTIFICATES[kind]
    schema = claim.spec
    known = {*schema.model_fields, *CheckExtras.model_fields}
    for field in given:
        if field not in known:
            raise _unknown_field((*place, field), known - _REFUSED_FIELDS.keys())
        if field in _REFUSED_FIELDS:
            raise _Mistake((*place, field), *_REFUSED_FIELDS[field])

    own = {field: given[field] for field in CheckExtras.model_fields if field in given}
    extras = _validated(CheckExtras, own, place)
    data_sets = [
        f for f, referent in schema.refers.items() if referent in _BY_SOURCE and f in given
    ]
    data = {f: _source(given[f], (*place, f), folder) for f in data_sets}
    job = {field: value for field, value in given.items() if field not in own}
    for (field, value), why in claim.unprovable.items():
        if job.get(field) == value:
            raise _Mistake((*place, field), *why)
    if claim.takes_require and "require" not in job:
        cause = "This check has no `require`, so it could neither pass nor fail."
        example = claim.example_requirement
        raise _Mistake(place, cause, f"Add one, such as `require = {{ {example} }}`.")
    for field, value in job["require"].items() if isinstance(job.get("require"), dict) else ():
        if isinstance(value, bool):
            cause = f"`{field}` takes a number, and would read true as 1 and false as 0."
            raise _Mistake((*place, "require", field), cause, "Give the number that you mean.")
    allowed = extras.allow_uploaded_labels
    return Check(
        name=extras.name or f"{index + 1}: {claim.name}",
        spec=_validated(schema, job | dict.fromkeys(("model", *data), "-"), place),
        data=data,
        allow_uploaded_labels=policy.allow_uploaded_labels if allowed is None else allowed,
        allow_repairs=tuple(sorted(set(policy.allow_repairs))),
    )


def _source(value: object, place: Place, folder: Path) -> DataSource:
    """What looks like a path stays one when its file is missing, so no name can stand in for it."""
    if isinstance(value, str):
        field = "id" if _ID.fullmatch(value) else "path" if _PATH.search(value) else "name"
        if field == "name" and value.strip() and (folder / value).exists():
            return _validated(BareWord, {"path": value}, place)
        value = {field: value}
    elif isinstance(value, list):
        value = {"path": value}
    elif not isinstance(value, dict):
        cause = f"`{place[-1]}` takes an upload's id, name or path."
        raise _Mistake(place, cause, "Put it in quotes.")
    return _validated(DataSource, value, place)


def _validated(schema: type[S], values: object, place: Place) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        errors = invalid.errors()
    # A misspelt field is also a missing one, and the misspelling is the cause.
    first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    where = (*place, *first["loc"])
    if first["type"] == "extra_forbidden":
        raise _unknown_field(where, _schema_at(schema, first["loc"][:-1]).model_fields)
    alike = [error for error in errors if error["loc"][:1] == first["loc"][:1]]
    choices = re.findall("'([^']+)'", str(first.get("ctx", {}).get("expected", "")))
    reason = str(invalid_fields(alike)).removesuffix(" Correct this and try again.")
    raise _Mistake(where, reason, _suggestion(first["input"], choices) or "Correct this.")


def _schema_at(schema: type[BaseModel], fields: Place) -> type[BaseModel]:
    for field in fields:
        annotation = schema.model_fields[str(field)].annotation
        parts = (annotation, *get_args(annotation))
        schema = next(p for p in parts if isinstance(p, type) and issubclass(p, BaseModel))
    return schema


def _nearest(word: object, choices: Iterable[str], cutoff: float = 0) -> str | None:
    by_case = {choice.lower(): choice for choice in choices}
    found = get_close_matches(str(word).lower(), by_case, n=1, cutoff=cutoff)
    return by_case[found[0]] if found else None


def _suggestion(word: object, choices: Iterable[str]) -> str:
    nearest = _nearest(word, choices, cutoff=0.6)
    return f"Did you mean `{nearest}`?" if nearest else ""


def _unknown_field(place: Place, valid: Iterable[str]) -> _Mistake:
    field = str(place[-1])
    specs = [claim.spec for claim in CERTIFICATES.values()]
    requiring = [claim.spec for claim in CERTIFICATES.values() if claim.takes_require]
    required = [name for spec in requiring for name in _schema_at(spec, ("require",)).model_fields]
    data = [name for spec in specs for name, kind in spec.refers.items() if kind in _BY_SOURCE]
    fields_of: dict[str, Container[str]] = {
        "at the top, above any [heading]": ("allow_repairs",),
        "under [model]": ModelSource.model_fields,
        "under [mlflow]": Promotion.model_fields,
        "in a check's `require = { … }`": required,
        "in a [[check]]": ("kind", "require", *data),
    }
    homes = [f" `{field}` goes {home}." for home, fields in fields_of.items() if field in fields]
    remedy = f"The nearest valid field is `{_nearest(field, valid)}`.{''.join(homes)}"
    return _Mistake(place, f"There is no field {field[:80]!r} here.", remedy)


def _depth(place: Place, document: Mapping[str, Any]) -> int:
    """How many steps of `place` the document has."""
    value: Any = document
    for depth, step in enumerate(place):
        try:
            value = value[step]
        except (LookupError, TypeError):
            return depth
    return len(place)


def _line_of(place: Place, text: str) -> int:
    """tomllib keeps no positions, so find the shortest start of the file that defines `place`."""
    lines = [f"{line}\n" for line in text.split("\n")]
    closings = [number for number, line in enumerate(lines, 1) if re.search("[]}\"']", line)]

    def depth_by(line: int) -> int:
        # A start that ends inside a value of several lines is read on to that value's end.
        for end in [line, *(end for end in closings if end > line)]:
            with suppress(tomllib.TOMLDecodeError):
                return _depth(place, tomllib.loads("".join(lines[:end])))
        return _depth(place, tomllib.loads(text))

    return bisect_left(range(len(lines)), depth_by(len(lines)), key=depth_by)
