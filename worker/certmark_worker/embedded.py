"""The embedded service's worker. A byte on standard input wakes it, and the end stops it."""

import logging
import os
import threading

from certmark_store.settings import Settings
from certmark_store.store import Store


def main() -> None:
    logging.basicConfig(format="%(levelname)s worker: %(message)s")
    woken = threading.Event()

    def listen() -> None:
        while os.read(0, 4096):
            woken.set()
        os._exit(0)  # The parent is gone. A half-done shard is safe to drop.

    threading.Thread(target=listen, daemon=True).start()
    from certmark_worker.loop import Worker  # Seconds to import, so listen first.

    worker = Worker(Store.open(Settings()))
    while woken.wait():
        woken.clear()
        while worker.work():
            pass


if __name__ == "__main__":
    main()
