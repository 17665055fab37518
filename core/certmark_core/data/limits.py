"""How much an upload of data may hold. Each limit is checked before the memory is spent."""

from dataclasses import dataclass

from certmark_core.schemas.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str = "Upload a part of the data."

    def require(self, amount: int, subject: str) -> None:
        """Refuse `subject`, a noun phrase that can open a sentence, if `amount` is too much."""
        if amount > self.most:
            raise self.refusal(subject)

    def refusal(self, subject: str) -> InputError:
        cause = f"{subject} is past the limit of {self.most:,} {self.unit}."
        return InputError("too_large", cause, self.remedy)


FILE_BYTES = Limit(4 * 2**30, "bytes in one file")
UNPACKED_BYTES = Limit(8 * 2**30, "bytes once unpacked")
MEMBERS = Limit(500_000, "files and folders")
LIST_BYTES = Limit(64 * 2**20, "bytes in the list of files")
TAR_HEADER_BYTES = Limit(16 * 2**10, "bytes of headers for one file", "Pack the files as a zip.")
PATH_LENGTH = Limit(1024, "characters in a path", "Shorten the names.")
PATH_DEPTH = Limit(32, "folders in a path", "Nest the folders less deeply.")

DATA_BYTES = Limit(
    4 * 2**30,
    "bytes in memory (one for a uint8 element, four for any other)",
    "Upload a part of the data, or smaller images.",
)
ROWS = Limit(10_000_000, "rows")
CLASSES = Limit(100_000, "classes", "Check that the labels are classes, numbered from 0.")

IMAGE_BYTES = Limit(256 * 2**20, "bytes in one image file", "Scale the image down.")
IMAGE_PIXELS = Limit(2**26, "pixels in one image", "Scale the image down.")
ALL_PIXELS = Limit(2**34, "pixels in all images before resizing", "Scale the images down.")

_AS_ARRAYS = "Save the data as `.npz`, with the inputs as `x` and the labels as `y`."
TABLE_BYTES = Limit(256 * 2**20, "bytes in a table", _AS_ARRAYS)
TABLES = Limit(20, "tables beside images", "Keep only the table to be read.")
ROW_LENGTH = Limit(4 * 2**20, "characters in one row", _AS_ARRAYS)
COLUMNS = Limit(200_000, "columns", _AS_ARRAYS)

TEXT_BYTES = Limit(100_000, "bytes in one text", "Shorten it: a model reads 512 tokens at most.")
TEXT_COLUMNS = Limit(100, "fields in its records", "Keep only the texts and the labels.")
