"""What a worker tells its stand-in: a line, repeated for as long as the long shard lasts.

A stand-in hears these before its slow imports, so this module imports nothing of ours.
"""

import json
import time
from dataclasses import asdict, dataclass

FLAG = "--stand-in"
CALL_SECONDS = 0.25

_CALL_LASTS_SECONDS = 2


@dataclass(frozen=True)
class Call:
    """The long shards up the line, as (job, project), and the memory that their processes hold."""

    beside: tuple[tuple[str, str], ...] = ()
    held_bytes: int = 0

    def line(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class Calls:
    """The stand-in's end. A worker that stands in for nobody has one that never hears a call."""

    def __init__(self) -> None:
        self.last, self._heard = Call(), 0.0

    def hear(self, line: bytes) -> None:
        fields = json.loads(line)
        self.last = Call(tuple(map(tuple, fields["beside"])), fields["held_bytes"])
        self._heard = time.monotonic()

    @property
    def is_wanted(self) -> bool:
        """False for a stand-in whose caller has stopped calling."""
        return not self.last.beside or time.monotonic() < self._heard + _CALL_LASTS_SECONDS
