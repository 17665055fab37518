"""The Celery application that both ends share. Its one message says only "look for work"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.exceptions import ChannelError

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings

LOOK_FOR_WORK = "certmark.look_for_work"

_QUEUE = "certmark"
_TIMEOUT_SECONDS = 3
_MOST_MESSAGES = 64
_SIGN_SECONDS = 30
# Left to itself, Celery takes any certificate.
_TLS = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
_CERTIFICATE_CHECKS = ("required", "optional", "none")


def _redis_url(text: str) -> str:
    """A bare `/`, `?` or `#` would put part of the password in the port, and so in the log."""
    with suppress(ValueError):
        url = urlsplit(text := text.strip())
        is_whole = url.port != 0 and "@" not in url.path + url.query + url.fragment
        is_redis = url.scheme in ("redis", "rediss") and re.fullmatch("/?[0-9]*", url.path)
        if is_whole and is_redis and url.hostname:
            return text
    raise InputError(
        "bad_broker_url",
        "CERTMARK_BROKER_URL is not of the form redis://:PASSWORD@HOST:PORT/NUMBER.",
        "Correct it. In a password, write `/` as `%2F`, `?` as `%3F` and `#` as `%23`.",
    )


def _checking_certificates(text: str) -> str:
    if (url := urlsplit(text)).scheme != "rediss":
        return text
    query = _TLS | dict(parse_qsl(url.query))
    query["ssl_cert_reqs"] = query["ssl_cert_reqs"].lower().removeprefix("cert_")
    if query["ssl_cert_reqs"] not in _CERTIFICATE_CHECKS:
        cause = "CERTMARK_BROKER_URL has an unknown `ssl_cert_reqs`."
        raise InputError("bad_broker_url", cause, "Leave it out, or write `required` or `none`.")
    return url._replace(query=urlencode(query)).geturl()


class _Celery(Celery):  # type: ignore[misc]
    """It goes by our setting alone, where Celery's own would prefer the `CELERY_` variables."""

    backend_cls = "disabled"

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self.conf.certmark_url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self.conf.certmark_url, **options)


def celery_app(settings: Settings) -> Celery:
    assert settings.broker_url is not None
    url = _checking_certificates(_redis_url(settings.broker_url.get_secret_value()))
    app = _Celery("certmark", broker=url, loader="app")
    app.conf.update(
        certmark_url=url,
        task_default_queue=_QUEUE,
        task_ignore_result=True,
        task_publish_retry=False,
        broker_connection_max_retries=None,
        # Without these a frozen Redis blocks the sender for ever.
        broker_transport_options={
            "socket_timeout": _TIMEOUT_SECONDS,
            "socket_connect_timeout": _TIMEOUT_SECONDS,
        },
        # Together these keep a busy worker from holding messages that an idle one could use.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        # Forking breaks torch's threads and CUDA, and a spawned child is slow to import torch.
        worker_pool_start_method="spawn",
        worker_proc_alive_timeout=300,
    )
    return app


class Broker:
    """Redis, as the API and a worker's heartbeat see it.

    The API keeps a key there that names its `installation`. A worker that does not find the key
    gets none of that API's messages.
    """

    def __init__(self, settings: Settings) -> None:
        self._app = celery_app(settings)

    @contextmanager
    def _channel(self) -> Iterator[Any]:
        """Raises if Redis cannot be reached."""
        with self._app.pool.acquire(block=True) as connection:
            connection.ensure_connection(max_retries=0)
            yield connection.default_channel

    def backlog(self) -> int:
        """The messages that no worker has taken."""
        with self._channel() as channel:
            try:
                return int(channel.queue_declare(_QUEUE, passive=True).message_count)
            except ChannelError:  # Redis keeps no empty list.
                return 0

    def wake(self, waiting: int, installation: str) -> None:
        """Top the queue up to one message for each waiting shard."""
        with self._channel() as channel:
            channel.client.set(f"{_QUEUE}.{installation}", "", ex=_SIGN_SECONDS)
        if waiting:
            for _ in range(min(waiting, _MOST_MESSAGES) - self.backlog()):
                self._app.send_task(LOOK_FOR_WORK)

    def why_unheard(self, installation: str) -> str | None:
        """Why that installation's API cannot wake a worker here, if it cannot."""
        try:
            with self._channel() as channel:
                is_shared = channel.client.exists(f"{_QUEUE}.{installation}")
        except Exception as error:
            return f"Redis cannot be reached: {error}"
        return None if is_shared else "No API of this database is using this Redis."

    def is_ready(self) -> bool:
        try:
            self.backlog()
        except Exception:
            return False
        return True
