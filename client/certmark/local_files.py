"""From the paths that a user names to the files that are uploaded."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from certmark_core.schemas.files import NamedFile

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def _named(paths: Paths) -> list[NamedFile]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [NamedFile(Path(path).name, Path(path)) for path in listed]


def model_files(paths: Paths) -> list[NamedFile]:
    """The given files, and the external weights that a lone ONNX file names beside itself."""
    files = _named(paths)
    if len(files) == 1 and files[0].path.suffix.lower() == ".onnx":
        files += _external_weights(files[0].path)
    return files


def _external_weights(path: Path) -> list[NamedFile]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        return []  # The service says what is wrong with it.
    locations = {
        entry.value
        for tensor in graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    # A file must not be able to make us upload anything from outside its own folder.
    beside = {file.name: file for file in path.parent.iterdir() if file.is_file()}
    names = {str(location).removeprefix("./") for location in locations}
    return [NamedFile(name, beside[name]) for name in sorted(names & beside.keys() - {path.name})]


@contextmanager
def dataset_files(paths: Paths) -> Iterator[list[NamedFile]]:
    """The given files. A folder is zipped, the same way each time, so that its digest lasts."""
    files = _named(paths)
    if len(files) > 1 or not files[0].path.is_dir():
        yield files
        return
    folder = files[0].path.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        zipped = Path(scratch, "data.zip")
        with zipfile.ZipFile(zipped, "w") as archive:
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
                entry.file_size = path.stat().st_size
                with path.open("rb") as source, archive.open(entry, "w") as member:
                    shutil.copyfileobj(source, member)
        yield [NamedFile(f"{folder.name}.zip", zipped)]
