"""Run the service in this process: the API, with the embedded worker or the cluster's broker."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings
from certmark_worker.embedded import Supervisor

if TYPE_CHECKING:
    import uvicorn

    from certmark.registry.watcher import RegistryWatcher
    from certmark_app.service import Service, Workers

LOOPBACK = "127.0.0.1"

# How long the requests in flight get to finish, once the server is told to stop.
_STOP_SECONDS = 20


@contextmanager
def _service(
    settings: Settings, passing_key: str | None, *, is_private: bool
) -> Iterator["Service"]:
    with ExitStack() as stack:
        workers: Workers
        if settings.is_cluster:
            from certmark_store.broker import Broker

            workers = Broker(settings)
        else:
            # Started first, so that it imports torch while this process imports the API.
            workers = stack.enter_context(closing(Supervisor(settings)))
        from certmark_app import live_servers, signing_key
        from certmark_app.service import Service
        from certmark_store.store import Store

        store = Store.open(settings)
        stack.callback(store.database.engine.dispose)
        store.database.migrate()
        if not (is_private or settings.is_cluster):
            stack.enter_context(live_servers.running(settings))
        if not is_private:
            signing_key.require_not_forgotten(settings)
        yield Service(store, workers, passing_key, is_private=is_private)


def _server(service: "Service") -> "uvicorn.Server":
    import uvicorn

    from certmark_app.main import create_app

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.long_polls.is_stopping = True  # Long polls answer now, and are not cut off.
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        # Longer than clients and proxies keep a connection, or a request could meet its closing.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    return Server(config)


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    is_v6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise InputError(
            "cannot_listen",
            f"Cannot listen on {host}, port {port}: {error.strerror}.",
            "Choose another `--port` or `--host`.",
        ) from error
    # Accepted connections inherit this. Without it, each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"


def serve(
    settings: Settings,
    host: str,
    port: int,
    announce: Callable[[str, Path | None], None],
    watcher: "RegistryWatcher | None" = None,
) -> None:
    """Serve until a signal comes. `announce` gets the URL, and the API key's file if it has one."""
    listener, url = _listen(host, port)
    passing_key = watcher.passing_key if watcher else None
    with listener, _service(settings, passing_key, is_private=False) as service:
        from certmark_app.secret_files import ensure_api_key

        server = _server(service)
        announce(url, ensure_api_key(service.store))
        with watcher.watching(server.config.app, url) if watcher else nullcontext():
            server.run([listener])


@contextmanager
def private_server(settings: Settings, api_key: str) -> Iterator[str]:
    """The URL of a server on a free loopback port, which takes `api_key` while it lasts.

    It makes a signing key only for a service that has never had one.
    """
    listener, url = _listen(LOOPBACK, 0)
    with listener, _service(settings, api_key, is_private=True) as service:
        server = _server(service)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
