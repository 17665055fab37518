"""Command-line flags made from a schema's fields, so that the two never differ."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo


def _parts(annotation: Any) -> Iterator[Any]:
    """The annotation and every type inside it."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for part in get_args(annotation):
            yield from _parts(part)


def _nested(field: FieldInfo) -> type[BaseModel] | None:
    parts = field.annotation, *get_args(field.annotation)
    return next((p for p in parts if isinstance(p, type) and issubclass(p, BaseModel)), None)


def _is_list(field: FieldInfo) -> bool:
    return any(get_origin(part) is tuple for part in _parts(field.annotation))


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags(
    schema: type[BaseModel], skip: Collection[str] = (), prefix: str = ""
) -> list[click.Option]:
    """Values stay text, and the schema checks them. A nested field is `--outer-inner`."""
    options = []
    for name, field in schema.model_fields.items():
        if name in skip:
            continue
        flag, parts = flag_name(prefix + name), list(_parts(field.annotation))
        text = field.description or ""
        if inner := _nested(field):
            options += flags(inner, prefix=f"{name}_")
        elif bool in parts:
            options.append(click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text))
        else:
            words = [
                str(w) for part in parts if get_origin(part) is Literal for w in get_args(part)
            ]
            shown = "LIST" if _is_list(field) else "NUMBER" if {int, float} & {*parts} else ""
            if not (field.is_required() or field.default is None or _is_list(field)):
                text += f" [default: {field.default}]"
            options.append(
                click.Option(
                    [flag],
                    metavar="|".join(filter(None, (shown, *words))) or "TEXT",
                    multiple=_is_list(field),
                    help=text.strip(),
                )
            )
    return options


def given(schema: type[BaseModel], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The schema's fields that the user set. A list may be repeated flags or comma-separated."""
    found = {}
    for name, field in schema.model_fields.items():
        value = values.get(prefix + name)
        if inner := _nested(field):
            value = given(inner, values, f"{name}_") or None
        elif isinstance(value, tuple):
            value = [item.strip() for each in value for item in each.split(",")] or None
        if value is not None:
            found[name] = value
    return found
