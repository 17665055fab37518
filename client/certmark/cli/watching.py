"""The options with which `serve` watches an MLflow registry."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from certmark.gating.policy import Policy

if TYPE_CHECKING:
    from certmark.registry.watcher import RegistryWatcher

watch_option = click.option(
    "--watch",
    metavar="POLICY",
    multiple=True,
    type=click.Path(path_type=Path),
    envvar="CERTMARK_WATCH",
    show_envvar=True,
    help="Gate every version of the MLflow models that this policy names. May be repeated.",
)
poll_option = click.option(
    "--poll-seconds",
    default=60.0,
    show_default=True,
    type=click.FloatRange(0.1, 86_400),
    envvar="CERTMARK_POLL_SECONDS",
    show_envvar=True,
    help="How often to look at the registry when no webhook comes.",
)


def watcher_of(policies: Sequence[Path], poll_seconds: float) -> "RegistryWatcher | None":
    if not policies:
        return None
    from certmark.registry.watcher import RegistryWatcher

    return RegistryWatcher(
        [Policy.load(path) for path in policies],
        poll_seconds,
        secret=os.environ.get("CERTMARK_MLFLOW_WEBHOOK_SECRET", "").strip(),
        api_key=os.environ.get("CERTMARK_WATCH_API_KEY", "").strip(),
    )
