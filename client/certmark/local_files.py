"""From the paths that a user names to the files that are uploaded."""

import gzip
import json
import os
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from certmark.errors import UploadRejectedError
from certmark.hub_folders import HubFolder
from certmark.systems import portable, visible_entries
from certmark.transformers_flavor import as_hub_folder, serves_plainly
from certmark_core.data.messages import listing, refusing_damage
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, base_name, file_sha256, protobuf_fields
from certmark_core.schemas.folders import CONFIG, is_folder
from certmark_core.schemas.models import NO_GRAPH, ModelOptions

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

MANIFEST = "MLmodel"

_UNIX = 3  # A zip records the system that made each entry.
# ONNX itself allows no larger file.
_MAX_UNPACKED_BYTES = 2**31 - 1
_MAX_MANIFEST_BYTES = 1 << 20
_DATA_FIELDS = {"pytorch": "model_data", "onnx": "data"}
_FLAVORS = "`pytorch`, `onnx` or `transformers`"
_HARMLESS_OPTIONS = {
    "inter_op_num_threads",
    "intra_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
}
# A type, of a column or of the items in it, that does not carry a real number through unchanged.
_ROUNDING_TYPE = re.compile(r'"type": "(?!(double|float|string|tensor|array|object)")')
_PLAIN_PROVIDERS = ("CPUExecutionProvider", "CUDAExecutionProvider")
_HOW_TO_LOG = (
    'Log it with `mlflow.pytorch.log_model(…, input_example=…, serialization_format="pt2")` or '
    "`mlflow.onnx.log_model`, with no `code_paths`, `extra_session_config` or other providers "
    "than the default ones."
)


def _named(paths: Paths) -> list[NamedFile]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [NamedFile(Path(path).name, Path(path)) for path in listed]


def model_files(paths: Paths) -> list[NamedFile]:
    """The given files, and the external weights that a lone ONNX file names beside itself.

    An MLflow model's folder stands for the network in it, and a Hugging Face folder for its files.
    A `.onnx.gz` stands for the file in it.
    """
    files = _named(paths)
    if hub := hub_folder(paths):
        return hub.files
    if len(files) == 1 and files[0].name.lower().endswith(".onnx.gz") and files[0].path.is_file():
        return [_unpacked(files[0])]
    if len(files) == 1 and (files[0].path / MANIFEST).is_file():
        files = _named(network_file(files[0].path))
    if folder := next((file.path for file in files if file.path.is_dir()), None):
        raise InputError(
            "unknown_format",
            f"{folder} is a folder, and neither MLflow's nor one with a {CONFIG}.",
            "Name the model's file in it: safetensors, a checkpoint, ONNX or .pt2.",
        )
    graphs = [file for file in files if file.path.suffix.lower() == ".onnx"]
    if graphs and len(files) == 1:
        return files + _external_weights(files[0].path)
    for graph in graphs:
        _require_same_weights(graph.path, files)
    return files


def _unpacked(packed: NamedFile) -> NamedFile:
    """A temporary file, which lasts as long as the result does.

    Digests and seeds then go by the model, and packing it anew changes neither.
    """
    folder, name = tempfile.mkdtemp(), packed.name[: -len(".gz")]
    file = NamedFile(name, Path(folder, name))
    weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    with packed.open() as stream, file.path.open("wb") as target:
        # A browser may unpack a download and leave its name.
        source = gzip.GzipFile(fileobj=stream) if stream.read(2) == b"\x1f\x8b" else stream
        stream.seek(0)
        try:
            while target.write(source.read(1 << 20)):
                if target.tell() > _MAX_UNPACKED_BYTES:
                    cause = f"{packed.name} unpacks to over {_MAX_UNPACKED_BYTES:,} bytes."
                    raise InputError("too_large", cause, "No ONNX file is that large.")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            cause = f"{packed.name} is cut short or damaged."
            raise InputError("damaged_file", cause, "Download or copy it again.") from error
    if _locations(file.path):
        cause = f"The model in {packed.name} keeps its weights in other files."
        raise InputError("missing_file", cause, f"Unpack it beside them, and name {name}.")
    return file


def hub_folder(paths: Paths) -> HubFolder | None:
    """The Hugging Face folder that `paths` names, if it names one or an MLflow model of one."""
    files = _named(paths)
    if len(files) != 1 or not (folder := files[0].path).is_dir():
        return None
    if not (folder / MANIFEST).is_file():
        return HubFolder.at(folder)
    flavors = _flavors(folder)
    served = flavors.pop("python_function", {})
    if flavors.keys() != {"transformers"}:
        return None
    return as_hub_folder(folder, flavors["transformers"], served, _signature(folder))


def _signature(folder: Path) -> Any:
    manifest = yaml.safe_load((folder / MANIFEST).read_bytes())
    if manifest.get("is_signature_from_type_hint"):
        raise _refusal("says that its signature comes from type hints, so MLflow would ignore it")
    return manifest.get("signature")


def _refusal(cause: str) -> InputError:
    return InputError("unsupported_mlflow_model", f"The MLflow model {cause}.", _HOW_TO_LOG)


def _flavors(folder: Path) -> dict[str, dict[str, Any]]:
    manifest = folder / MANIFEST
    if not manifest.is_file():
        raise _refusal(f"has no {MANIFEST} file")
    if is_folder(path.name for path in folder.iterdir()):
        raise _refusal("is also a Hugging Face folder, from which other loaders take other weights")
    if manifest.stat().st_size > _MAX_MANIFEST_BYTES:
        raise _refusal(f"has an {MANIFEST} file of over {_MAX_MANIFEST_BYTES:,} bytes")
    try:
        flavors = yaml.safe_load(manifest.read_bytes())["flavors"]
        return {name: dict(settings) for name, settings in flavors.items()}
    except (yaml.YAMLError, RecursionError, LookupError, AttributeError, TypeError, ValueError):
        raise _refusal(f"has a damaged {MANIFEST} file") from None


def network_file(folder: Path) -> Path:
    """The `.pt2` or ONNX file that MLflow would load, or for `transformers` the folder itself.

    Refuses a folder that may serve another model.
    """
    if (folder / MANIFEST).is_file() and hub_folder(folder):
        return folder
    flavors = _flavors(folder)
    served = flavors.pop("python_function", None)
    if len(flavors) != 1 or not flavors.keys() <= _DATA_FIELDS.keys():
        names = [str(name)[:40] for name in flavors][:8] or ["python_function"]
        raise _refusal(f"must have the one flavour {_FLAVORS}, but has {names}")
    ((flavor, settings),) = flavors.items()
    data = settings.get(_DATA_FIELDS[flavor])
    if not isinstance(data, str) or data not in {path.name for path in folder.iterdir()}:
        raise _refusal(f"lacks the data that its {MANIFEST} file names")
    if served is not None and not serves_plainly(served, flavor, data):
        raise _refusal(f"would be served by something other than its `{flavor}` flavour")
    if settings.get("code") or (served or {}).get("code"):
        raise _refusal("brings code of its own, which could change its answers")
    _require_plain_session(settings)
    _require_real_inputs(_inputs(folder), flavor)
    file = folder / data if flavor == "onnx" else folder / data / "model.pt2"
    # Where there are both, MLflow loads the pickle.
    if (folder / data / "model.pth").exists():
        raise _refusal("is a pickle, which runs code when it is loaded")
    if not file.is_file():
        raise _refusal(f"has no {file.name}")
    return file


def _inputs(folder: Path) -> list[dict[str, Any]]:
    """The tensors or columns of an MLflow model's signature."""
    with refusing_damage(MANIFEST):
        return list(map(dict, json.loads((_signature(folder) or {}).get("inputs") or "[]")))


def _require_real_inputs(inputs: list[dict[str, Any]], flavor: str) -> None:
    """MLflow's server casts each request to the signature's types, and then casts it back.

    Only a tensor for ONNX is not cast back, so a network that does not take it gives no answer.
    """
    with refusing_damage(MANIFEST):
        types = {spec["tensor-spec"]["dtype"] for spec in inputs if "tensor-spec" in spec}
    if flavor == "pytorch" and types - {"float32", "float64"}:
        raise _refusal("has a signature that would round its inputs, and not keep them as floats")
    if whole := [s.get("name", "") for s in inputs if _ROUNDING_TYPE.search(json.dumps(s))]:
        raise InputError(
            "unsupported_mlflow_model",
            f"The MLflow model has a signature that would round its inputs {listing(whole)}, as "
            "whole numbers or dates do, which can take them out of any certified range.",
            "Log it with `infer_signature(frame.astype(float))`.",
        )


def served_columns(paths: Paths) -> tuple[str, ...] | None:
    """The order in which MLflow hands named columns to the network, if `paths` is such a model."""
    files = _named(paths)
    if len(files) != 1 or not (files[0].path / MANIFEST).is_file() or hub_folder(paths):
        return None
    inputs = _inputs(files[0].path)
    names = tuple(str(spec.get("name", place)).strip() for place, spec in enumerate(inputs))
    are_columns = all(spec.get("type") not in ("tensor", "array", "object") for spec in inputs)
    if len(inputs) > 1 and not are_columns and any(s.get("type") != "tensor" for s in inputs):
        raise _refusal("has arrays or objects among its signature's columns, so no order is known")
    if any(not isinstance(s.get("name", ""), str) and s["name"] != n for n, s in enumerate(inputs)):
        raise InputError(
            "unsupported_mlflow_model",
            "The MLflow model's signature has numbers for names, and not 0, 1, 2, … in order, so "
            "its server would rearrange an array's columns.",
            "Log it with `infer_signature(frame.rename(columns=str))`.",
        )
    return names if are_columns and any("name" in spec for spec in inputs) else None


def only_numbers(columns: tuple[str, ...], names: Sequence[str] | None) -> bool:
    """Whether `columns` are 0, 1, … and so ask for no order, unless `names` has those otherwise."""
    is_crossed = any(name in columns and name != str(at) for at, name in enumerate(names or ()))
    return columns == tuple(map(str, range(len(columns)))) and not is_crossed


def with_served_columns(paths: Paths, options: ModelOptions) -> ModelOptions:
    """`options`, with the `served_columns` for `feature_names` if that option can hold them."""
    if (columns := served_columns(paths)) is None or options.architecture == NO_GRAPH:
        return options
    if only_numbers(columns, options.feature_names):
        return options
    if options.feature_names not in (None, columns):
        raise InputError(
            "bad_feature_names",
            f"MLflow gives this model the columns {listing(columns)}, in that order, and "
            "`feature_names` says otherwise.",
            "Leave `feature_names` out, or log the model with its columns in the right order.",
        )
    try:
        ModelOptions(feature_names=columns)
    except ValidationError:
        return options
    return options.model_copy(update={"feature_names": columns})


def _require_plain_session(settings: dict[str, Any]) -> None:
    """MLflow hands these to ONNX Runtime, where an option can even name other weights."""
    options, providers = settings.get("onnx_session_options") or {}, settings.get("providers") or []
    if not isinstance(options, dict) or any(options[k] for k in options.keys() - _HARMLESS_OPTIONS):
        raise _refusal("has `onnx_session_options` that could change its answers")
    names = [providers] if isinstance(providers, str) else providers
    if not isinstance(names, list) or any(name not in _PLAIN_PROVIDERS for name in names):
        raise _refusal(
            "has execution providers, or options for them, that could change its answers"
        )


def _locations(path: Path) -> set[str]:
    """Where an ONNX file says that it keeps weights. Of a doubled field, every value is taken.

    This only chooses what to upload and refuses early. A certificate signs the locations that the
    service's reader found, and `check` goes by those.
    """
    # In onnx.proto: the graph's initializers and its nodes' tensors, and their external_data.
    external = [
        entry
        for graph in protobuf_fields(path.read_bytes(), 7)
        for numbers in ((5, 13), (1, 5, 5, 13))
        for entry in protobuf_fields(graph, *numbers)
    ]
    entries = [(protobuf_fields(each, 1), protobuf_fields(each, 2)) for each in external]
    found = (value for keys, values in entries if b"location" in keys for value in values)
    return {value.decode(errors="surrogateescape") for value in found}


def _require_same_weights(graph: Path, files: Sequence[NamedFile]) -> None:
    """Refuse a named file that would be read in the place of another, which a runtime opens."""
    for location in sorted(_locations(graph)):
        named = [file.path for file in files if file.name == base_name(location)]
        opened = graph.parent / location
        # A path with a drive is refused later. To look at it, Windows might call another host.
        if not named or Path(location).drive or not opened.is_file():
            continue
        if any(map(opened.samefile, named)):
            continue
        if file_sha256(opened) not in map(file_sha256, named):
            raise UploadRejectedError(
                "wrong_file",
                f"{graph.name} keeps weights at {location!r}, and {named[0]} is another file. "
                f"Name {opened} in its place.",
            )


def _external_weights(path: Path) -> list[NamedFile]:
    # A file must not be able to make us upload anything from outside its own folder.
    listed = {portable(file.name): file for file in path.parent.iterdir() if file.is_file()}
    names = {location.removeprefix("./") for location in _locations(path)}
    beside = {name: listed[portable(name)] for name in names if portable(name) in listed}
    sent = beside.keys() - {path.name}
    # The service goes by base names, so `w.bin` must not be sent where the graph has `sub/w.bin`.
    if clashes := sorted(name for name in names - beside.keys() if base_name(name) in sent):
        raise UploadRejectedError(
            "missing_file",
            f"{path.name} names both {base_name(clashes[0])!r} and {clashes[0]!r}, and an upload "
            "has one file for the two. Save the model again with its external data beside it.",
        )
    return [NamedFile(name, beside[name]) for name in sorted(sent)]


@contextmanager
def dataset_files(paths: Paths) -> Iterator[list[NamedFile]]:
    """The given files. Each folder is zipped, the same way on any system, so its digest lasts."""
    with tempfile.TemporaryDirectory() as scratch:
        yield [
            _zipped(file.path, Path(scratch, f"{number}.zip")) if file.path.is_dir() else file
            for number, file in enumerate(_named(paths))
        ]


def _zipped(folder: Path, target: Path) -> NamedFile:
    contents = list(_contents(folder, frozenset()))
    if contents == [folder]:
        raise InputError("no_data", f"{folder} is empty.", "Name a folder that holds the data.")
    with zipfile.ZipFile(target, "w") as archive:
        for path in contents:
            name = portable(path.relative_to(folder).as_posix())
            entry = zipfile.ZipInfo(f"{name}/" if path.is_dir() else name)
            entry.create_system = _UNIX
            if entry.is_dir():
                archive.writestr(entry, b"")
                continue
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)
    # A link keeps its own name, which may be a class's.
    name = folder.resolve().name if folder.name in ("", "..") else folder.name
    return NamedFile(f"{name}.zip", target)


def _contents(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Files and empty folders, through links. A class that was left out would renumber the rest."""
    if folder.resolve() in above:
        raise InputError("bad_link", f"{folder} links to a folder above it.", "Remove the link.")
    visible = visible_entries(folder)
    if not visible:
        yield folder
    for path in visible:
        if path.is_dir():
            yield from _contents(path, above | {folder.resolve()})
        elif path.is_file():
            yield path
        else:
            cause = f"{path} is a broken link, or is not an ordinary file."
            raise InputError("bad_link", cause, "Restore the file, or remove it.")
