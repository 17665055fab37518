"""Read a data set from a user's files, whatever their format."""

from collections.abc import Sequence

from certmark_core.data.archives import Contents, loose_name, open_upload
from certmark_core.data.arrays import read_arrays
from certmark_core.data.dataset import Dataset
from certmark_core.data.features import read_features
from certmark_core.data.members import Kind, suffix
from certmark_core.data.messages import Report, listed
from certmark_core.data.splits import by_part_name, choose_split
from certmark_core.data.texts import JSON_SUFFIXES, read_json_lines
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

# The service's own arrays, which it saves beside `x` and `y`.
_OWN_PREFIX = "certmark_"
_OFFICE_FILES = ("[Content_Types].xml", "META-INF/manifest.xml")


def read_dataset(files: Sequence[NamedFile], options: DatasetOptions) -> Dataset:
    """Read labelled inputs. Whatever is wrong with the files is an `InputError`."""
    report = Report()
    with open_upload(files, report) as upload:
        return _read(upload, options, report)


def is_named_as_json(name: str) -> bool:
    """The one thing that a lone file's name decides, since some text is a valid table too."""
    return suffix(loose_name(name).lower().removesuffix(".gz")) in JSON_SUFFIXES


def _read(upload: Contents, options: DatasetOptions, report: Report) -> Dataset:
    if any(member.name in _OFFICE_FILES for member in upload.members):
        raise InputError(
            "unknown_format",
            "The upload is a spreadsheet or another office document, which is not read.",
            "Save the sheet as “CSV UTF-8”.",
        )
    arrays = upload.of(Kind.NPY, Kind.IDX)
    if upload.archives:
        arrays = [a for a in arrays if not a.name.rpartition("/")[2].startswith(_OWN_PREFIX)]
    if upload.of(Kind.IMAGE):
        if len(arrays) > 1:
            cause = f"The upload holds both images and arrays: {listed([a.name for a in arrays])}."
            raise InputError("mixed_formats", cause, "Upload only the ones to be read.")
        from certmark_core.data.images import read_images

        return read_images(upload, options, report)
    if arrays:
        others = upload.of(Kind.TABLE, Kind.TEXT, Kind.OTHER)
        report.skipped("ignored_files", "files that are not arrays", [m.name for m in others])
        return read_arrays(arrays, options, report, is_packed=bool(upload.archives))

    lone_text = upload.of(Kind.TEXT) if len(upload.members) == 1 else []
    records = [member for member in upload.members if suffix(member.name) in JSON_SUFFIXES]
    tables = upload.of(Kind.TABLE) or lone_text or records
    if not tables:
        raise _nothing_to_read(upload)
    others = [member for member in upload.members if member not in tables]
    report.skipped("ignored_files", "files that are not tables", [m.name for m in others])
    parts = by_part_name(tables)
    read = read_json_lines if tables == records else read_features
    return read(parts[choose_split(parts, options.split, report)], options, report)


def _nothing_to_read(upload: Contents) -> InputError:
    names = listed([member.name for member in upload.members])
    return InputError(
        "unknown_format",
        f"No data was found in {names}. Pickles, PyTorch files, spreadsheets and archives inside "
        "archives are not opened."
        if names
        else "The upload holds no files.",
        "Upload an `.npz` with `x` and `y`, a pair of `.npy` or IDX files, a CSV table, JSON "
        "Lines of texts, or a zip or tar of images.",
    )
