"""Start a cluster worker in this process."""

import os
import secrets
import tempfile

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings
from certmark_store.store import Store


def run_worker(settings: Settings) -> None:
    """One pool child, which uses every core or one GPU. Returns when told to stop."""
    if not settings.is_cluster:
        raise InputError(
            "not_a_cluster",
            "A separate worker needs CERTMARK_DATABASE_URL and CERTMARK_BROKER_URL.",
            "Set both, or use `certmark serve` alone, which has a worker of its own.",
        )
    os.environ.update(settings.worker_environment())
    Store.open(settings).database.migrate()

    from certmark_worker.cluster import app
    from certmark_worker.devices import usable_devices

    usable_devices(settings.device)
    # Celery imports from the current folder, so make that an empty one.
    with tempfile.TemporaryDirectory(prefix="certmark-") as empty:
        os.chdir(empty)
        app.conf.imports = ["certmark_worker.cluster"]
        app.worker_main(
            [
                "--quiet",
                "worker",
                "--concurrency=1",
                f"--hostname={secrets.token_hex(4)}@%h",
                "--without-gossip",
                "--without-mingle",
                "--without-heartbeat",
            ]
        )
