"""Whether a genuine certificate answers the very question that a check asks.

Anyone who may submit jobs can get a signed `pass`: for a weaker requirement, easier data, or the
same weights read as another network. So everything that the verdict depends on is compared.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certmark.gating.schema import Check, DataSource
from certmark.local_files import dataset_files, only_numbers
from certmark_core.claims.departures import basis_of
from certmark_core.claims.registry import certificate_kind
from certmark_core.data.messages import printable
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import file_sha256, joint_sha256
from certmark_core.schemas.models import NO_GRAPH, ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import ARCHITECTURE, Provenance, Statement, UploadRecord

_HOLD_THEIR_GRAPH = ("onnx", "pt2")


def data_paths(source: DataSource, folder: Path) -> list[Path]:
    paths = [folder / Path(path).expanduser() for path in source.path]
    if missing := next((path for path in paths if not path.exists()), None):
        raise InputError(
            "no_data",
            f"The policy's data set {missing} does not exist. Paths start at the policy's folder.",
            'For an upload of that name, write `{ name = "…" }`. To check certificates without '
            'the file, write `{ path = "…", sha256 = "…" }`.',
        )
    return paths


def _may_be_folder(path: str, folder: Path) -> bool:
    """The data need not be at hand. A name that ends like `.csv` is then taken for a file's."""
    has_suffix = Path(path).suffix[1:].isalpha() and not path.endswith("/")
    return not has_suffix or (folder / Path(path).expanduser()).is_dir()


@dataclass(frozen=True)
class Wanted:
    """What a record of a data set must show. `files` gives the digests by name, if known.

    `folders` are the names in the source's `path` that may be folders, and so go up as `NAME.zip`.
    """

    source: DataSource
    sha256: str | None
    files: dict[str, str]
    folders: frozenset[str] = frozenset()

    @classmethod
    def of(cls, source: DataSource, folder: Path) -> "Wanted":
        if source.sha256 or not source.path:
            folders = (Path(path).name for path in source.path if _may_be_folder(path, folder))
            return cls(source, source.sha256, {}, frozenset(folders))
        with dataset_files(data_paths(source, folder)) as files:
            digests = [(file.name, file_sha256(file.path)) for file in files]
        return cls(source, joint_sha256([digest for _, digest in digests]), dict(digests))

    @property
    def is_only_a_name(self) -> bool:
        return self.sha256 is None and self.source.id is None

    def mismatch(self, record: UploadRecord) -> str | None:
        source = self.source
        if source.id not in (None, record.id) or source.name not in (None, record.name):
            return f"is {record.name or record.id!r}, not {str(source)!r}"
        if self.sha256 is None:
            return None
        if record.sha256 != self.sha256:
            return f"has the SHA-256 {record.sha256}, not {self.sha256}"
        # Among several files, the names say which part each plays.
        theirs = {file.name: file.sha256 for file in record.files}
        zipped = {f"{name}.zip": name for name in self.folders}
        names = {Path(path).name for path in source.path}
        is_renamed = names and names != {zipped.get(name, name) for name in theirs}
        if len(theirs) > 1 and (self.files != theirs if self.files else is_renamed):
            return "has its files under other names"
        if DatasetOptions.model_validate(record.read_as) != source.options:
            return "was read with other options"
        return None


def mismatches(
    statement: Statement, check: Check, data: Mapping[str, Wanted], options: ModelOptions
) -> list[str]:
    """Each way in which the certificate differs from the check."""
    predicate = statement.predicate
    if (job := certificate_kind(statement).job) != check.spec.kind:
        return [f"it is from {job}"]
    provenance = Provenance.model_validate(predicate, extra="ignore")
    assert provenance.model is not None  # Its files are the statement's subjects.
    found = [
        *_settings(type(check.spec).model_validate(predicate["settings"]), check.spec),
        *_data(provenance.datasets, data),
        *_reading(provenance.model.read_as, options, certificate_kind(statement).runs_model),
    ]
    for field, (referent, wanted) in check.spec.references().items():
        if referent == "fingerprint" and predicate[field] != wanted:
            found.append(f"its `{field}` is {predicate[field]}, and the policy's is {wanted}")
    if predicate["guarantee"] not in ("probabilistic", "deterministic"):
        found.append("it gives no guarantee")
    needs_drawn_labels = "triggers" in check.spec.refers and not check.allow_uploaded_labels
    if needs_drawn_labels and predicate["labels"] != "committed":
        found.append("the service did not draw its triggers' labels")
    return found


def objections(
    statement: Statement,
    check: Check,
    options: ModelOptions,
    columns: tuple[str, ...] | None = None,
) -> list[str]:
    """Why a certificate that answers the check cannot pass it, whatever its verdict.

    `options` are the policy's own, and `columns` are those that the model's signature names.
    """
    kind = certificate_kind(statement)
    repairs = _unallowed_repairs(statement, check) if kind.runs_model else []
    signed = kind.read(statement.predicate)
    unordered = *_unordered_lists(statement, options), *_unordered_property(check, options, columns)
    return [*repairs, *unordered, *kind.objections(signed)]


def _unordered_property(
    check: Check, options: ModelOptions, columns: tuple[str, ...] | None
) -> list[str]:
    names = options.feature_names
    if "property" not in check.data or not columns or columns == names:
        return []
    objection = (
        "It cannot pass, since the model's signature chooses which feature each of the "
        "property's X_0, X_1, … stands for. Say which, with `feature_names` under [model]."
    )
    return [] if only_numbers(columns, names) else [objection]


def _unordered_lists(statement: Statement, options: ModelOptions) -> list[str]:
    """A list follows the model's order, which its author chooses unless the policy does."""
    predicate = statement.predicate
    lists = {name: getattr(options, name) for name in ("mean", "std", "input_range")}
    lists["epsilon"] = predicate["settings"].get("epsilon")
    is_reordered = any(each["code"] == "columns_matched" for each in predicate["warnings"])
    return [
        f"It cannot pass, since the model takes the data's columns in an order of its own, and "
        f"`{name}` is a list. Say which order that means, with `feature_names` under [model]."
        for name, given in lists.items()
        if is_reordered and options.feature_names is None and isinstance(given, list | tuple)
        if len(given) > 1 + (name == "input_range")
    ]


def _unallowed_repairs(statement: Statement, check: Check) -> list[str]:
    """Bare weights need no allowance, since the policy's own `architecture` must match theirs."""
    return [
        f"It cannot pass, since {each.message}. Export the model again, or to accept that, put "
        f'`allow_repairs = ["{each.code}"]` at the top of the policy.'
        for each in basis_of(statement.predicate["model"]["read_as"]).departures
        if each.code not in (ARCHITECTURE, *check.allow_repairs)
    ]


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[str]:
    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return ", ".join(f"{k} {v}" for k, v in value.items() if v is not None)
        return "left out" if value is None else printable(value)

    for field, value in ours.items():
        if (given := theirs.get(field)) != value:
            yield f"its `{field}` is {shown(given)}, and the policy's is {shown(value)}"


def _settings(theirs: JobSpec, ours: JobSpec) -> Iterator[str]:
    def plain(spec: JobSpec) -> dict[str, Any]:
        # Some fields are left out when they are unset, and must be compared all the same.
        fields = dict.fromkeys(type(spec).model_fields)
        fields |= spec.model_dump(mode="json", exclude=set(spec.refers))
        return fields | ({"noise_std": None} if fields.get("noise_std") == "auto" else {})

    return _differences(plain(theirs), plain(ours))


def _data(records: Mapping[str, UploadRecord], data: Mapping[str, Wanted]) -> Iterator[str]:
    for field in sorted({*records, *data}):
        if field not in records or field not in data:
            yield f"only one of it and the policy has a `{field}`"
        elif mismatch := data[field].mismatch(records[field]):
            yield f"its `{field}` {mismatch}"


def _reading(read_as: Mapping[str, Any], options: ModelOptions, runs_model: bool) -> Iterator[str]:
    """`read_as` holds what was found, so an option that is left out stands for its default."""
    asked = dict.fromkeys(ModelOptions.model_fields) | options.model_dump(mode="json")
    if read_as.get("architecture") == NO_GRAPH and options.architecture in (None, NO_GRAPH):
        return _differences(read_as, {"checkpoint_key": options.checkpoint_key})
    holds_graph = read_as["format"] in _HOLD_THEIR_GRAPH or "library" in read_as
    if holds_graph:
        del asked["architecture"], asked["activation"]
        # A folder is run whole, but its key chooses the tensors that a fingerprint is about.
        if runs_model or "library" not in read_as:
            del asked["checkpoint_key"]
    elif asked["activation"] in (None, "relu") and read_as.get("activation") in (None, "relu"):
        del asked["activation"]
    notices = (*read_as.get("assumptions", ()), *read_as.get("repairs", ()))
    was_default = any(each["code"] in ("input_shape", "folder_shape") for each in notices)
    # Earlier certificates do not say whether their file fixes its shape.
    is_fixed = read_as.get("fixes_input_shape")
    needs_none = was_default or (holds_graph and is_fixed is None)
    if is_fixed or (asked["input_shape"] is None and needs_none):
        del asked["input_shape"]
    return _differences(read_as, asked)
