"""The embedded service's worker. A byte on standard input wakes it, and the end stops it."""

import os
import threading
from contextlib import ExitStack

from certmark_store.logs import log_as_json
from certmark_store.settings import Settings


def main() -> None:
    settings, woken, stopping = Settings(), threading.Event(), ExitStack()
    log_as_json(settings)
    stopping.callback(os._exit, 0)  # A half-done shard is safe to drop.

    def listen() -> None:
        with stopping:
            while os.read(0, 4096):
                woken.set()

    threading.Thread(target=listen, daemon=True).start()
    from certmark_store.store import Store
    from certmark_worker.loop import Worker  # Seconds to import, so listen first.

    worker = Worker(Store.open(settings))
    stopping.callback(worker.stop)
    while woken.wait():
        woken.clear()
        while worker.work():
            pass


if __name__ == "__main__":
    main()
