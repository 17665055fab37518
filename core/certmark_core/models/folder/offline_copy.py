"""A copy of a folder that a library's own loader may open, with no way out to other files."""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from certmark_core.data.limits import CLASSES
from certmark_core.data.messages import printable
from certmark_core.graph.refusals import refusing
from certmark_core.models.folder.files import Folder, Json
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import base_name
from certmark_core.schemas.folders import CONFIG, PROCESSOR, PROCESSORS, TOKENIZER_SETTINGS

_PLACES = re.compile(r".*_file|cache_dir")
_CALLS = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}
_attempts: ContextVar[list[str] | None] = ContextVar("attempts", default=None)


def other_reading(cause: str) -> InputError:
    return InputError(
        "unsupported_folder",
        f"A loader might read this folder as another model, since {cause}.",
        "Load the model as you deploy it, and save it unsharded in a new folder with "
        "`save_pretrained`, or with timm's `save_for_hf`.",
    )


@contextmanager
def offline_copy(folder: Folder, *, with_weights: bool = False) -> Iterator[str]:
    """The copy's path. Whatever a loader raises meanwhile refuses the folder.

    It has every file that lies with the weights, except Python's. A setting that names a place
    names a damaged file instead, so a loader that follows it fails.
    """
    with refusing(CONFIG):
        for key in ("num_labels", "num_classes"):
            CLASSES.require(folder.document(CONFIG).get(key) or 0, f"`{key}` in {CONFIG}")
    files = {name: file for name, file in folder.beside.items() if not name.endswith(".py")}
    files |= {base_name(file.name): file for file in folder.weights if with_weights}
    # Windows cannot remove weights that are still mapped into memory.
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        place, damaged = Path(scratch, "model"), Path(scratch, "damaged")
        place.mkdir()
        damaged.write_bytes(b"\xff")
        for name, file in files.items():
            if name in (CONFIG, PROCESSOR, PROCESSORS, *TOKENIZER_SETTINGS):
                folder.settings(name)
                if json.detect_encoding(folder.content(name)) != "utf-8":
                    cause = f"{name} has a byte-order mark or is UTF-16, which no loader reads."
                    raise InputError("unsupported_folder", cause, "Save it as plain UTF-8.")
                (place / name).write_text(json.dumps(_sent_to(str(damaged), folder.document(name))))
            else:
                shutil.copyfile(file.path, place / name)
        with refusing_loader(scratch), offline():
            yield str(place)


@contextmanager
def refusing_loader(scratch: str = "") -> Iterator[None]:
    """The libraries refuse files with errors of any type. `scratch` is a path to leave unsaid."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].replace(scratch, "") or type(error).__name__
        raise other_reading(f"its library cannot load it ({printable(reason, 200)})") from error


def _sent_to(path: str, document: Json) -> Json:
    named = {key: path for key, value in document.items() if value and _PLACES.fullmatch(key)}
    inner = document.get("image_processor")
    return (
        document
        | named
        | ({"image_processor": _sent_to(path, inner)} if type(inner) is dict else {})
    )


@contextmanager
def offline() -> Iterator[None]:
    """This thread reaches no host meanwhile. A try refuses the folder, even if it is caught."""
    _watch_sockets()
    attempts: list[str] = []
    token = _attempts.set(attempts)
    try:
        yield
    finally:
        _attempts.reset(token)
        if attempts:
            raise other_reading("its library would download a part of it")


@cache
def _watch_sockets() -> None:
    def watch(event: str, _arguments: object) -> None:
        if event in _CALLS and (attempts := _attempts.get()) is not None:
            attempts.append(event)
            # Not an OSError, after which a library would wait and try again.
            raise RuntimeError("certmark loads a folder offline")

    sys.addaudithook(watch)
