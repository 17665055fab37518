"""Command-line flags made from a schema's fields, so that the two never differ."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    """One that may also be a single number is not, or a repeated flag would make it a list."""
    has_tuple = any(get_origin(part) is tuple for part in _parts(field.annotation))
    return has_tuple and float not in get_args(field.annotation)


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


def refuse_repeats(command: click.Command, arguments: Sequence[str], parent: click.Context) -> None:
    """Click keeps only the last value of a repeated flag, and says nothing of the others."""
    context = click.Context(command, parent, command.name, **command.context_settings)
    _, rest, order = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(order).items():
        if count > 1 and isinstance(option, click.Option) and not option.multiple:
            if option.is_flag and not option.secondary_opts:
                continue
            flag = "/".join((*option.opts, *option.secondary_opts))
            raise click.UsageError(f"{flag} takes one value, and is given {count} times.", context)
    if isinstance(command, click.Group) and rest and (inner := command.commands.get(rest[0])):
        refuse_repeats(inner, rest[1:], context)
