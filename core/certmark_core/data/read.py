"""The way in: a user's files become a data set, or a refusal that says what to change."""

from collections.abc import Sequence

from certmark_core.data.arrays import read_arrays
from certmark_core.data.dataset import Dataset
from certmark_core.data.members import open_members
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile


def read_dataset(files: Sequence[NamedFile], options: DatasetOptions) -> Dataset:
    """Read labelled inputs. Whatever is wrong with the files is an `InputError`."""
    if options.resize:
        raise InputError("unused_option", "Arrays cannot be resized.", "Leave out `resize`.")
    with open_members(files) as members:
        return read_arrays(members)
