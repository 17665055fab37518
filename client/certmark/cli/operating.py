"""The commands that run the service, and the options with which it watches an MLflow registry."""

import os
from contextlib import suppress
from pathlib import Path

import click

from certmark.policy import Policy


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
@click.option(
    "--watch",
    metavar="POLICY",
    multiple=True,
    type=click.Path(path_type=Path),
    envvar="CERTMARK_WATCH",
    show_envvar=True,
    help="Gate every version of the MLflow models that this policy names. May be repeated.",
)
@click.option(
    "--poll-seconds",
    default=60.0,
    show_default=True,
    type=click.FloatRange(0.1, 86_400),
    envvar="CERTMARK_POLL_SECONDS",
    show_envvar=True,
    help="How often to look at the registry when no webhook comes.",
)
def serve(host: str, port: int, watch: tuple[Path, ...], poll_seconds: float) -> None:
    """Run the service: embedded, or the API of a cluster if its two URLs are set."""
    from certmark import serving
    from certmark_store.logs import die_with_any_thread, log_as_json
    from certmark_store.settings import Settings, warn_of_unknown_settings

    settings = Settings()
    log_as_json(settings)
    die_with_any_thread()
    warn_of_unknown_settings()

    def announce(url: str, key_file: Path | None) -> None:
        mode = "a cluster's API" if settings.is_cluster else f"embedded, in {settings.data}"
        click.echo(f"certmark is at {url} ({mode}). Its reference is at /docs.")
        if key_file is not None:
            click.echo(f"The API key is in {key_file}")
        elif settings.api_key is None:
            click.echo("The API key is the one given earlier. Set CERTMARK_API_KEY to replace it.")

    watcher = None
    if watch:
        from certmark.registry.watcher import RegistryWatcher

        watcher = RegistryWatcher(
            [Policy.load(path) for path in watch],
            poll_seconds,
            secret=os.environ.get("CERTMARK_MLFLOW_WEBHOOK_SECRET", "").strip(),
            api_key=os.environ.get("CERTMARK_WATCH_API_KEY", "").strip(),
        )
    with suppress(KeyboardInterrupt):  # The server passes its signal on, once it has stopped.
        serving.serve(settings, host, port, announce, watcher)


@click.command()
@click.option("--check", is_flag=True, help="Only test whether a worker on this host answers.")
def worker(check: bool) -> int:
    """Run one worker of a cluster, on every core or on one GPU."""
    from certmark_store.settings import Settings
    from certmark_worker.cluster import answers_here, run_worker

    if check:
        return int(not answers_here(Settings()))
    run_worker(Settings())
    return 0


COMMANDS = (serve, worker)
