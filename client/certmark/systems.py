"""What Windows and macOS do differently with files. Linux is the reference for every digest."""

import codecs
import re
import stat
import sys
import unicodedata
from pathlib import Path

# What Explorer and the Finder leave in a folder, besides names that start with a dot.
_LITTER = ("thumbs.db", "desktop.ini", "icon\r")
# Windows opens a device for these, in any folder and with any suffix.
_DEVICE = re.compile(r"(?i)(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)")
# It refuses these characters, and drops dots and spaces from a name's end.
_UNFIT = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$')


def _system() -> str:
    """A function, so that a type checker reads every system's branch."""
    return sys.platform


def portable(name: str) -> str:
    """macOS may list `é` as `e` and an accent. Git, and other systems, have the one letter."""
    return unicodedata.normalize("NFC", name) if _system() == "darwin" else name


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds but for hidden files, in the same order on every system."""
    shown = (path for path in folder.iterdir() if not (path.name[0] == "." or _is_litter(path)))
    return sorted(shown, key=lambda path: portable(path.name))


def _is_litter(path: Path) -> bool:
    """Only if this system hides it. A `Thumbs.db` that came with the data counts, as on Linux."""
    if path.name.lower() not in _LITTER:
        return False
    status = path.lstat()
    return bool(
        getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN
        or getattr(status, "st_flags", 0) & stat.UF_HIDDEN
    )


def storable(name: str) -> str:
    """One file's or folder's name, with `_` where Windows would not make an ordinary file of it."""
    if _system() != "win32":
        return name
    return "_" * bool(_DEVICE.match(name)) + _UNFIT.sub("_", name)


def identity(path: Path) -> str:
    """Equal for two paths that are one file, where letter case does not tell files apart."""
    return portable(str(path)).lower() if _system() in ("win32", "darwin") else str(path)


def read_redirected(path: Path) -> bytes:
    """A command's saved output, as it was printed. Windows PowerShell's `>` writes UTF-16."""
    content = path.read_bytes()
    if content.startswith(codecs.BOM_UTF16_LE):
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)
