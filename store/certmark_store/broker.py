"""The Celery application that both ends share. Its one message says only "look for work"."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from celery import Celery
from kombu.exceptions import ChannelError

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings

LOOK_FOR_WORK = "certmark.look_for_work"

_QUEUE = "certmark"
_TIMEOUT_SECONDS = 3
_MOST_MESSAGES = 64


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


def celery_app(settings: Settings) -> Celery:
    assert settings.broker_url is not None
    app = Celery("certmark", broker=_redis_url(settings.broker_url.get_secret_value()))
    app.conf.update(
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
    """The sending end."""

    def __init__(self, settings: Settings) -> None:
        self._app = celery_app(settings)

    def backlog(self) -> int:
        """The messages that no worker has taken. Raises if Redis cannot be reached."""
        with self._app.pool.acquire(block=True) as connection:
            connection.ensure_connection(max_retries=0)
            try:
                queue = connection.default_channel.queue_declare(_QUEUE, passive=True)
            except ChannelError:  # Redis keeps no empty list.
                return 0
            return int(queue.message_count)

    def wake(self, waiting: int) -> None:
        """Top the queue up to one message for each waiting shard."""
        if waiting:
            for _ in range(min(waiting, _MOST_MESSAGES) - self.backlog()):
                self._app.send_task(LOOK_FOR_WORK)

    def is_ready(self) -> bool:
        try:
            self.backlog()
        except Exception:
            return False
        return True
