"""A copy of the source with something added, as a contributor would add it."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FOLDERS = ("core", "store", "worker", "app", "client")


def extended_copy(folder, toy, lines):
    """Copy the source into `folder`, and return the PYTHONPATH that runs the copy.

    The files under `tests/toys/<toy>` join it, at the same relative paths, and replace none.
    `lines` holds (file, text, line): `line` goes in after the one line that contains `text`.
    """
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    source = ROOT / "tests" / "toys" / toy
    for file in source.rglob("*"):
        if file.is_file() and file.suffix != ".pyc":
            target = folder / file.relative_to(source)
            assert not target.exists()
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    for file, text, line in lines:
        old = (folder / file).read_text("utf-8").splitlines()
        (at,) = (number for number, each in enumerate(old, 1) if text in each)
        (folder / file).write_text("\n".join([*old[:at], line, *old[at:], ""]), "utf-8")
    return os.pathsep.join(str(folder / name) for name in _FOLDERS)
