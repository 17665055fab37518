"""The Celery application that both ends share. Its one message says only "look for work"."""

from celery import Celery
from kombu.exceptions import ChannelError

from certmark_store.settings import Settings

LOOK_FOR_WORK = "certmark.look_for_work"

_QUEUE = "certmark"
_TIMEOUT_SECONDS = 3
_MOST_MESSAGES = 64


def celery_app(settings: Settings) -> Celery:
    assert settings.broker_url is not None
    app = Celery("certmark", broker=settings.broker_url.get_secret_value())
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
