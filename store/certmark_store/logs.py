"""Logs as JSON lines on standard error. Each line carries the ids that its work is about."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from pythonjsonlogger.json import JsonFormatter

from certmark_store.settings import Settings

_OURS = ("certmark", "certmark_app", "certmark_store", "certmark_worker")

_ids: ContextVar[Mapping[str, str]] = ContextVar("ids", default=MappingProxyType({}))


@contextmanager
def about(**ids: str) -> Iterator[None]:
    token = _ids.set({**_ids.get(), **ids})
    try:
        yield
    finally:
        _ids.reset(token)


def _with_ids(record: logging.LogRecord) -> bool:
    vars(record).update(_ids.get())
    return True


def _end_process(failure: threading.ExceptHookArgs) -> None:
    message = "A background thread died, so the process ends."
    logging.getLogger(__name__).critical(message, exc_info=failure.exc_value)
    os._exit(1)


def die_with_any_thread() -> None:
    """A process that has lost a thread looks well and is not. Its supervisor starts another."""
    threading.excepthook = _end_process


def log_as_json(settings: Settings) -> None:
    """Libraries log only warnings, since their other lines may hold URLs with secrets in them."""
    handler = logging.StreamHandler()
    handler.addFilter(_with_ids)
    handler.setFormatter(
        JsonFormatter(
            ["levelname", "name", "message"],
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            timestamp="time",
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in _OURS:
        logging.getLogger(name).setLevel(settings.log_level.upper())
