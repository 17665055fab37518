"""A worker in a child process. A line on its standard input wakes it, and the end stops it."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

_STOP_SECONDS = 3


class Child:
    def __init__(self, environment: Mapping[str, str], *arguments: str) -> None:
        # -P keeps the current folder, which may hold anyone's files, off the import path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "certmark_worker.embedded", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=environment,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, line: bytes = b"") -> None:
        """It never waits. A line that does not fit in the pipe is dropped whole."""
        with suppress(BrokenPipeError, ValueError):  # Either end may have been closed.
            self._pipe.write(line + b"\n")

    def close(self) -> int:
        """The worker gets a moment to give its shard back. Returns its exit status."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        return self._process.wait()
