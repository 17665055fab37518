"""What a page of 50 certifications, of 10,000 inputs each, costs the API."""

import tempfile
from pathlib import Path

from tests.support import long_lists, servers

PAGES = ("jobs", "certificates", "summaries/jobs", "summaries/certificates")


def measure() -> dict[str, dict[str, float]]:
    """Each page is read from a new process, which has no freed memory to use again."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"data": Path(folder), "log_level": "warning"}
        with servers.serving(**settings) as server:
            long_lists.fill(server, Path(folder))
        for page in PAGES:
            with servers.serving(**settings) as server:
                servers.until(lambda: server.http.get("/readyz").json()["workers"])
                answer, megabytes = long_lists.read(server, f"/v1/{page}")
            figures[page] = {
                "MB sent": len(answer.content) / 1e6,
                "MB more at the peak": megabytes,
                "seconds": answer.elapsed.total_seconds(),
            }
    return figures
