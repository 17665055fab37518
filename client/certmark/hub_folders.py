"""Which files of a Hugging Face folder are the model."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from certmark.systems import portable, visible_entries
from certmark_core.data.messages import listing, refusing_damage
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import (
    CONFIG,
    INDEX_SUFFIX,
    OTHER_VOCABULARY,
    SETTINGS,
    USUAL_WEIGHTS,
    VOCABULARIES,
    holds_weights,
    is_folder,
)

# In the order in which `from_pretrained` looks for them.
_USUAL = [name + end for name in USUAL_WEIGHTS for end in ("", INDEX_SUFFIX)]
# What `Trainer` saves beside the weights. No loader takes these where it finds the usual names.
_BOOKKEEPING = re.compile(r"training_args\.bin|(rng_state(_\d+)?|scheduler|scaler)\.pth?")
# What Git, the hub's client, editors and TensorBoard leave.
_TOOLS = re.compile(
    r"\.(git(hub)?|cache|huggingface|eval_results|dvc|ipynb_checkpoints|idea|vscode)(/.*)?"
)
_LITTER = re.compile(
    r"\.(git(attributes|ignore|keep|modules)|(docker|dvc)ignore|DS_Store)|events\.out\.tfevents\.[\w.-]+"
    r"|\.(editorconfig|lfsconfig|python-version|[\w-]+\.(ya?ml|toml))|(?i:thumbs\.db|desktop\.ini|icon\r)"
)
# macOS keeps a file's attributes in `._NAME`, which begins as no weights do.
_ATTRIBUTES = b"\0\5\26\7"
# Tokenizers and pictures. Any other file that is not text might be weights.
_HARMLESS_BINARIES = (".model", ".spm", ".png", ".jpg", ".jpeg", ".gif", ".webp")
# Quantised to two bits, float32 weights would still take more than this share of their bytes.
_LEAST_WEIGHTS_SHARE = 0.05


@dataclass(frozen=True)
class HubFolder:
    """`files` are the weights that its loader would take, and all that surely holds no weights.

    The rest is `left_out`, since with a copy it could go out as the unmarked model.
    `strangers` are all that is not among the files and is not known to be idle, hidden or not,
    and whatever is left out and is large enough to be that model.
    """

    files: list[NamedFile]
    left_out: list[str]
    strangers: list[str]

    @classmethod
    def at(cls, folder: Path) -> Self | None:
        paths = {portable(path.relative_to(folder).as_posix()): path for path in _visible(folder)}
        top = [name for name in paths if "/" not in name]
        if not is_folder(top):
            return None
        _require_plain_names(paths)
        chosen = _weights(folder, top)
        rest = [name for name in paths if name not in chosen]
        left_out = [name for name in rest if not _is_harmless(name, paths[name])]
        if odd := [name for name in left_out if name in SETTINGS and name.endswith(".json")]:
            cause = f"{odd[0]} is UTF-16 or is no text, which no loader reads."
            raise InputError("unsupported_folder", cause, "Save it as plain UTF-8.")
        taken = (*chosen, *(name for name in rest if name not in left_out))
        files = [NamedFile(name, paths[name]) for name in taken]
        least = _LEAST_WEIGHTS_SHARE * sum(paths[name].stat().st_size for name in chosen)
        large = [name for name in left_out if paths[name].stat().st_size >= least]
        return cls(files, left_out, sorted({*large, *_strangers(folder, taken)}))

    def with_files_of(self, other: Path, names: Collection[str]) -> Self:
        """With every file of the folder `other`, and without any of these `names` of its own."""
        theirs = {portable(p.name): p for p in visible_entries(other) if p.is_file()}
        _require_plain_names(theirs)
        ours = [file for file in self.files if file.name not in (*names, *theirs)]
        files = [*ours, *(NamedFile(*each) for each in theirs.items())]
        return replace(self, files=files, strangers=[*self.strangers, *_strangers(other, theirs)])


def _require_plain_names(names: Collection[str]) -> None:
    """The service and Windows take a backslash for a folder, and a loader here does not."""
    if odd := [name for name in names if "\\" in name]:
        cause = f"These files of the folder have a backslash in their name: {listing(odd)}."
        raise InputError("unsupported_folder", cause, "Rename them, or move them out.")


def _visible(folder: Path) -> Iterator[Path]:
    for path in visible_entries(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _visible(path)


def _strangers(folder: Path, taken: Collection[str]) -> Iterator[str]:
    """Loaders search a folder's whole listing, and a setting can name any file in it."""
    is_usual = not set(_USUAL).isdisjoint(taken)
    is_searched = VOCABULARIES[0] not in taken and not set(VOCABULARIES).isdisjoint(taken)
    for path in sorted(folder.rglob("*")):
        if (name := portable(path.relative_to(folder).as_posix())) in taken:
            continue
        if is_searched and OTHER_VOCABULARY.search(name):
            is_idle = False
        elif _TOOLS.fullmatch(name):
            is_idle = not is_weights_name(name)
        elif path.is_dir():
            is_idle = not (path.is_symlink() or is_weights_name(name) or name.lower() in SETTINGS)
        elif is_weights_name(name):
            is_idle = _is_attributes(path) or (is_usual and bool(_BOOKKEEPING.fullmatch(name)))
        else:
            is_idle = _is_attributes(path) or bool(_LITTER.fullmatch(path.name))
        if not is_idle:
            yield name


def _is_attributes(path: Path) -> bool:
    if not (path.name.startswith("._") and path.is_file()):
        return False
    with path.open("rb") as file:
        return file.read(4) == _ATTRIBUTES


def is_weights_name(name: str) -> bool:
    return holds_weights(name.removesuffix(".tar")) or name.endswith(INDEX_SUFFIX)


def document(path: Path) -> dict[str, Any]:
    with refusing_damage(path.name):
        return dict(json.loads(path.read_bytes()))


def _weights(folder: Path, names: list[str]) -> list[str]:
    """The main file comes first. Other libraries use other names, so a lone one of any will do."""
    lone = [name for name in names if name.endswith(INDEX_SUFFIX)]
    lone = lone or [name for name in names if name.endswith(".safetensors")]
    lone = lone or [name for name in names if name.endswith(".onnx")]
    usual = [name for name in _USUAL if name in names]
    named = document(folder / CONFIG).get("transformers_weights") if CONFIG in names else None
    main = named or next(iter(usual), None) or (lone[0] if len(lone) == 1 else None)
    if main not in names:
        raise InputError(
            "no_weights",
            f"{folder} has no {named or 'model.safetensors, pytorch_model.bin, index or ONNX'}.",
            "Download the weights too, or name the model's file.",
        )
    if not str(main).endswith(INDEX_SUFFIX):
        # Where PyTorch's and Optimum's exporters put an ONNX model's external data.
        return [str(main), *(name for name in names if name in (f"{main}.data", f"{main}_data"))]
    with refusing_damage(str(main)):
        shards = sorted(set(map(str, document(folder / main)["weight_map"].values())))
    if missing := [name for name in shards if name not in names]:
        cause = f"{main} names shards that are not in {folder}: {listing(missing)}."
        raise InputError("missing_file", cause, "Download them too.")
    return [*shards, str(main)]


def _is_harmless(name: str, path: Path) -> bool:
    if is_weights_name(name):
        return False
    with path.open("rb") as file:
        return name.lower().endswith(_HARMLESS_BINARIES) or b"\0" not in file.read(1 << 16)
