"""A data set from image files, labelled by a table or else by the folders that they are in."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

import numpy as np

from certmark_core.data import limits
from certmark_core.data.archives import Contents
from certmark_core.data.class_numbers import Labels, labels_from_names
from certmark_core.data.dataset import Dataset
from certmark_core.data.label_table import ImageIndex, LabelTable
from certmark_core.data.members import Kind, Member
from certmark_core.data.messages import Report, listed, quoted, require_only
from certmark_core.data.pixels import stack_images
from certmark_core.data.splits import (
    by_part_name,
    choose_split,
    is_split,
    split_words,
    unknown_split,
    words,
)
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

Folder = tuple[str, ...]

_USE_FOLDERS = "Put each class's images in a folder of its own, or add a CSV of `filename,label`."


def read_images(upload: Contents, options: DatasetOptions, report: Report) -> Dataset:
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
        chosen, labels = _label_by_folder(images, upload.folders, options.split, report)
    rows = {image: row for row, image in enumerate(chosen)}
    in_stored_order = [(rows[image], image) for image in images if image in rows]
    return Dataset.of(format, stack_images(in_stored_order, options.resize, report), labels, report)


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
    elif naming := by_part_name([m for m in tables if read(m).names_images]):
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


def _label_by_folder(
    images: Sequence[Member], folders: Collection[Folder], split: str | None, report: Report
) -> tuple[list[Member], Labels]:
    """The images by class and then by name, and their labels. `folders` include empty ones."""
    holders = {image.folders for image in images}
    root = _root(holders)
    elsewhere: list[set[str]] = []
    if _are_splits(holders, root):
        parts = defaultdict(set)
        for folder in holders - {root}:
            parts[folder[len(root)]].add(folder)
        holders = parts[choose_split(parts, split, report)]
        elsewhere = [
            _children(part, _root(part)) for name, part in parts.items() if split_words(name)
        ]
        images = [image for image in images if image.folders in holders]
        root = _root(holders)
    elif split is not None and not any(is_split(name, split) for name in root):
        raise unknown_split(split, [])
    _require_class_folders(images, holders, root)
    if root and not elsewhere:
        report.repair("wrapping_folder", f"Found the classes inside {quoted('/'.join(root))}.")

    classes = _children(holders, root)
    names = [image.folders[len(root)] for image in images]
    if all(map(_is_number, classes)):
        labels = _numbered(names, classes, report)
    else:
        known = classes.union(*(other for other in elsewhere if other & classes))
        if missing := sorted(known - classes):
            message = f"Classes that only other splits hold keep their numbers: {listed(missing)}."
            report.repair("classes_elsewhere", message)
        _require_clear_order(known, _children(folders, root) - known)
        labels = labels_from_names(names, known, report)
    order = sorted(range(len(images)), key=lambda row: (labels.y[row], images[row].name))
    return [images[row] for row in order], Labels(labels.y[order], labels.classes, labels.names)


def _root(holders: Collection[Folder]) -> Folder:
    """The folder that holds the class folders. A lone class can be known only by its number."""
    pairs = zip(min(holders), max(holders), strict=False)
    shared = tuple(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return shared[:-1] if len(holders) == 1 and shared and _is_number(shared[-1]) else shared


def _children(folders: Iterable[Folder], root: Folder) -> set[str]:
    depth = len(root)
    return {folder[depth] for folder in folders if len(folder) > depth and folder[:depth] == root}


def _nested(holders: Iterable[Folder], root: Folder) -> list[Folder]:
    """Folders of images below the class folders, other than a class's own `images`."""
    return sorted(folder for folder in holders if folder[len(root) + 1 :] not in ((), ("images",)))


def _are_splits(holders: Collection[Folder], root: Folder) -> bool:
    """One folder named `train` may be a class of vehicles, unless it has classes of its own."""
    named = {word for name in _children(holders, root) for word in split_words(name)}
    return len(named) > 1 or (len(named) == 1 and bool(_nested(holders, root)))


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def _require_class_folders(images: Sequence[Member], holders: set[Folder], root: Folder) -> None:
    if root in holders:
        loose = next(image.name for image in images if image.folders == root)
        cause = (
            f"The images, such as {quoted(loose)}, are all in one folder and have no labels. "
            "If only the pictures matter, as for `unrelated` triggers, any two folders will do."
            if len(holders) == 1
            else f"{quoted(loose)} is outside the class folders, so it has no label."
        )
        raise InputError("no_labels", cause, _USE_FOLDERS)
    nested = _nested(holders, root)
    if nested or _are_splits(holders, root):
        example = "/".join(nested[0] if nested else min(holders))
        cause = f"It is not clear which folder in {quoted(example)} names the class."
        raise InputError("unclear_classes", cause, _USE_FOLDERS)


def _numbered(names: Sequence[str], classes: Collection[str], report: Report) -> Labels:
    numbers = {name: int(name) for name in sorted(classes)}
    last = max(numbers, key=numbers.__getitem__)
    limits.CLASSES.require(numbers[last] + 1, f"The class folder {quoted(last)}")
    if len(set(numbers.values())) < len(numbers):
        cause = f"Two of the class folders {listed(numbers)} are the same number."
        raise InputError("unclear_classes", cause, "Merge them, or rename one.")
    if list(numbers.values()) != list(range(len(numbers))):
        report.repair(
            "numbered_folders",
            "Each folder's name was read as its class number. torchvision's ImageFolder sorts "
            "these names as text instead, so a model trained through it numbers them otherwise.",
        )
    return Labels(np.array([numbers[name] for name in names], np.int64), numbers[last] + 1)


def _require_clear_order(classes: Collection[str], empty: Collection[str]) -> None:
    remedy = "Name every class folder by the model's number for it"
    if empty:
        raise InputError(
            "unclear_classes",
            f"There are no images in {listed(sorted(empty))}. Counting such a folder as a class "
            "would change the numbers of the others.",
            f"{remedy}, or remove what is not a class.",
        )
    for number, name in enumerate(sorted(classes)):
        if _is_number(name) and int(name) != number:
            word = min(other for other in classes if not _is_number(other))
            cause = (
                f"The class folders mix numbers, as {quoted(name)}, and names, as {quoted(word)}."
            )
            raise InputError("unclear_classes", cause, f"{remedy}.")
