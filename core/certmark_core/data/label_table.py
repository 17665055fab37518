"""Labels for images from a table that names each file."""

from collections.abc import Sequence

from certmark_core.data import limits
from certmark_core.data.archives import path_parts
from certmark_core.data.class_numbers import Labels, column_labels
from certmark_core.data.members import IMAGE_SUFFIXES, Member, suffix, without_suffix
from certmark_core.data.messages import Report, listed, quoted
from certmark_core.data.splits import choose_split, is_split, unknown_split
from certmark_core.data.table import LABEL_NAMES, Column, Row, Table, read_table
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

_FILE_NAMES = ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "imagepath")
_SPLIT_NAMES = ("split", "subset", "set")
_ENDING_PARTS = 4
_SAMPLE_CELLS = 200_000


class ImageIndex:
    """Finds images by their paths or the ends of them, with or without the extension."""

    def __init__(self, images: Sequence[Member]) -> None:
        self._whole: dict[str, list[Member]] = {}
        self._endings: dict[str, list[Member]] = {}
        for image in images:
            for name in {image.name, without_suffix(image.name)}:
                self._whole.setdefault(name, []).append(image)
                parts = name.split("/")
                for start in range(max(1, len(parts) - _ENDING_PARTS), len(parts)):
                    self._endings.setdefault("/".join(parts[start:]), []).append(image)

    def find(self, cell: str, folder: str) -> Sequence[Member]:
        """The images that `cell` could mean, in a table that lies in `folder`."""
        parts = [part for part in path_parts(cell) if part != ".."][-limits.PATH_DEPTH.most - 2 :]
        path = "/".join(parts)
        found = (
            self._whole.get(f"{folder}/{path}") or self._whole.get(path) or self._endings.get(path)
        )
        # A path from the user's own disk ends with the whole of the path in the archive.
        endings = (self._whole.get("/".join(parts[start:])) for start in range(1, len(parts)))
        return found or next(filter(None, endings), ())


class LabelTable:
    """A table beside images, and which of its columns names them, if any does."""

    def __init__(self, data: bytes, name: str, index: ImageIndex, options: DatasetOptions) -> None:
        known = [*LABEL_NAMES, *_FILE_NAMES, "id", *filter(None, [options.label_column])]
        self.table: Table = read_table(data, name, known=known, header=options.header)
        self._index, self._options = index, options
        self._folder = name.rpartition("/")[0]
        self._files = self._file_column()

    @property
    def names_images(self) -> bool:
        return self._files is not None

    def labelled(self, split: str | None, report: Report) -> tuple[list[Member], Labels]:
        """The images that the rows name, in their order, and their labels."""
        table, files = self.table, self._files
        if files is None:
            row = next(table.rows())
            raise InputError(
                "missing_image",
                f"No column names the uploaded images. {table.source.place(row.line)} has "
                f"{listed(row.cells)}.",
                "Add a column `filename` with each image's name.",
            )
        report.repairs += table.repairs
        label = self._label_column(files, report)
        lines: dict[Member, int] = {}
        cells = []
        for row in self._rows(files, split, report):
            image = self._image(row, files)
            if lines.setdefault(image, row.line) != row.line:
                cause = f"{table.source.place(row.line)} names {quoted(image.name)} again"
                raise InputError(
                    "duplicate_image",
                    f"{cause}, after line {lines[image]}.",
                    "Keep one of the rows.",
                )
            cells.append(row.cells[label.index])
        return list(lines), column_labels(
            table, list(lines.values()), cells, self._options.header, report
        )

    def _file_column(self) -> Column | None:
        """The likeliest column of file names. An index matches `7.png` too, so it ranks last."""
        table = self.table
        columns = [column for column in table.columns if column.key not in LABEL_NAMES]
        found: dict[Column, set[Member]] = {column: set() for column in columns}
        with_suffix = set()
        for number, row in enumerate(table.rows()):
            if number * len(table.columns) > _SAMPLE_CELLS:
                break
            for column in columns:
                cell = row.cells[column.index]
                found[column].update(self._index.find(cell, self._folder)[:1])
                if suffix(cell) in IMAGE_SUFFIXES:
                    with_suffix.add(column)
        ranks = {
            column: (
                column in with_suffix,
                column.key in _FILE_NAMES,
                bool(column.name),
                len(images),
            )
            for column, images in found.items()
            if images or column in with_suffix
        }
        top = max(ranks.values(), default=None)
        best = [column for column, rank in ranks.items() if rank == top]
        if len(best) > 1 and any(
            len({tuple(self._index.find(row.cells[c.index], self._folder)) for c in best}) > 1
            for row in table.rows()
        ):
            raise InputError(
                "unclear_file_column",
                f"In {quoted(table.source.name)}, both {best[0].label} and {best[1].label} could "
                "name the images.",
                "Give the table the header `filename,label`, and no other column of file names.",
            )
        return best[0] if best else None

    def _label_column(self, files: Column, report: Report) -> Column:
        table = self.table
        if self._options.label_column:
            label = table.find_column(self._options.label_column, "label_column")
            if label == files:
                cause = f"`label_column` is {label.label}, which names the images."
                raise InputError("unknown_column", cause, "Set it to the column of classes.")
            return label
        columns = [c for c in table.columns if c != files and not table.is_index(c)]
        if named := table.named_label_column(columns):
            return named
        columns = [c for c in columns if not c.empty and c.key not in _SPLIT_NAMES]
        if len(columns) != 1:
            raise table.unclear_labels(columns)
        report.repair("label_column", f"Read {columns[0].label} as the labels.")
        return columns[0]

    def _rows(self, files: Column, split: str | None, report: Report) -> list[Row]:
        rows = list(self.table.rows())
        for column in self.table.columns:
            if column.key in _SPLIT_NAMES and not column.empty:
                chosen = choose_split({row.cells[column.index] for row in rows}, split, report)
                return [row for row in rows if row.cells[column.index] == chosen]
        if split is None or is_split(self.table.source.name, split):
            return rows
        rows = [row for row in rows if _lies_in(self._image(row, files), split)]
        if not rows:
            raise unknown_split(split, [])
        report.repair("split_chosen", f"Read only the images in a folder named {quoted(split)}.")
        return rows

    def _image(self, row: Row, files: Column) -> Member:
        cell, place = row.cells[files.index], self.table.source.place(row.line)
        found = self._index.find(cell, self._folder)
        if len(found) > 1 and (split := self._options.split):
            found = [image for image in found if _lies_in(image, split)] or found
        if not cell:
            cause = f"{place} has no file name in {files.label}."
            raise InputError("missing_image", cause, "Fill it in, or remove the row.")
        if not found:
            raise InputError(
                "missing_image",
                f"{place} names {quoted(cell)}, which is not among the uploaded images.",
                "Add the image, correct the name (letter case counts), or remove the row.",
            )
        if len(found) > 1:
            raise InputError(
                "unclear_image",
                f"{place} names {quoted(cell)}, which could be {listed([i.name for i in found])}.",
                "Write the image's folder and extension too.",
            )
        return found[0]


def _lies_in(image: Member, split: str) -> bool:
    return any(is_split(folder, split) for folder in image.folders)
