"""Phrases that the readers' refusals share."""

from collections.abc import Iterable, Sequence

from certmark_core.graph.refusals import printable
from certmark_core.schemas.errors import InputError

EXPORT_LINES = (
    "Where you trust the model, load it and export it:\n"
    "  program = torch.export.export(model.eval(), (example_batch,))\n"
    '  torch.export.save(program, "model.pt2")\n'
    "Then upload model.pt2."
)
OR_EXPORT = "Any other network can be uploaded as ONNX, or as .pt2 from torch.export."


def listed(names: Iterable[str], limit: int = 8) -> str:
    items = list(names)
    shown = ", ".join(printable(name) for name in items[:limit])
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def damaged(name: str, why: object) -> InputError:
    reason = str(why).strip().partition("\n")[0] or type(why).__name__
    return InputError(
        "damaged_file",
        f"{printable(name)} is damaged or cut short ({printable(reason)}).",
        "Save or copy it again, and upload the new file.",
    )


def runs_code(name: str, what: str) -> InputError:
    return InputError(
        "unsafe_file",
        f"{printable(name)} is {what}, and loading it would run code from the file.",
        EXPORT_LINES,
    )
