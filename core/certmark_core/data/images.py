"""A data set from image files, labelled by a table or else by their folders."""

from collections.abc import Sequence

from certmark_core.data import limits
from certmark_core.data.class_folders import label_by_folder
from certmark_core.data.image_stack import stack_images
from certmark_core.data.label_table import ImageIndex, LabelTable
from certmark_core.data.labels import Labels
from certmark_core.data.members import Kind, Member, without_suffix
from certmark_core.data.messages import listed, quoted
from certmark_core.data.reading import Reading, require_only
from certmark_core.data.report import Report
from certmark_core.data.splits import choose_split, split_words, words
from certmark_core.data.upload import Upload
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError


def read_images(upload: Upload, options: DatasetOptions, report: Report) -> Reading:
    images = upload.of(Kind.IMAGE)
    tables = upload.of(Kind.TABLE) or [text for text in upload.of(Kind.TEXT) if _says_labels(text)]
    limits.TABLES.require(len(tables), "The upload")
    unused = [m.name for m in upload.members if m.kind is not Kind.IMAGE and m not in tables]
    report.skipped("ignored_files", "files that are not images", unused)
    if table := _label_table(tables, images, options, report):
        require_only(options, {"resize", "split", "label_column", "header"}, "images")
        format, (chosen, labels) = "images+csv", _label_by_table(table, images, options, report)
    else:
        require_only(options, {"resize", "split"}, "images in class folders")
        format = "image folders"
        chosen, labels = label_by_folder(images, upload.folders, options.split, report)
    rows = {image: row for row, image in enumerate(chosen)}
    in_stored_order = [(rows[image], image) for image in images if image in rows]
    return Reading(format, stack_images(in_stored_order, options.resize, report), labels)


def _says_labels(text: Member) -> bool:
    return bool({"label", "labels"} & set(words(text.name.rpartition("/")[2])))


def _label_table(
    tables: Sequence[Member], images: Sequence[Member], options: DatasetOptions, report: Report
) -> LabelTable | None:
    """The table that names the images. With none, class folders may still label them."""
    if not tables:
        return None
    index = ImageIndex(images)

    def read(member: Member) -> LabelTable:
        return LabelTable(member.read(limits.TABLE_BYTES), member.name, index, options)

    in_one_folder = len({image.folders for image in images}) == 1
    if len(tables) == 1:
        table = read(tables[0])
        if table.names_images or in_one_folder:
            return table
    elif naming := {without_suffix(m.name): m for m in tables if read(m).names_images}:
        member = naming[choose_split(naming, options.split if len(naming) > 1 else None, report)]
        report.skipped("ignored_files", "other tables", [m.name for m in tables if m != member])
        return read(member)
    names = listed([member.name for member in tables])
    report.warn("unused_table", f"No image is named in {names}, so the folders give the labels.")
    return None


def _label_by_table(
    table: LabelTable, images: Sequence[Member], options: DatasetOptions, report: Report
) -> tuple[list[Member], Labels]:
    chosen, labels = table.labelled(options.split, report)
    holders = {image.folders for image in chosen}
    parts = {word for folders in holders for name in folders for word in split_words(name)}
    if options.split is None and {"train", "test"} <= parts and len(holders) > 1:
        raise InputError(
            "several_splits",
            f"{quoted(table.table.source.name)} names images in both `train` and `test`.",
            "Set `split` to the one to read.",
        )
    named = set(chosen)
    if left_out := [image.name for image in images if image not in named]:
        note = report.warn if options.split is None else report.repair
        note("unlisted_images", f"Left out images that no chosen row names: {listed(left_out)}.")
    return chosen, labels
