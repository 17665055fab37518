"""The terminal. Results go to standard output, and progress to standard error."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from certmark.client import Client, Job
from certmark_core.certificates.formatting import visible
from certmark_core.schemas.base import Notice

# With markup off, a name such as "[red]" stays text.
console = Console(markup=False, highlight=False, emoji=False)


def say(text: str, style: str = "") -> None:
    """Wrapped on a terminal; one line in a file, where programs may search it."""
    console.print(Text(visible(text), style), soft_wrap=not console.is_terminal)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: bool = True) -> None:
    """Columns with nothing in them are left out."""
    cells = [[visible(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    kept = [at for at in range(len(headings)) if any(row[at] != "-" for row in cells)]
    # Text that wraps needs the room of the padding, or its words break in 80 columns.
    padding = 0 if not right and len(kept) > 6 else 1
    drawn = Table(box=box.SIMPLE_HEAD, padding=(0, padding), collapse_padding=True, pad_edge=False)
    for at in kept:
        drawn.add_column(headings[at], justify="right" if right else "left", overflow="fold")
    for row in cells:
        drawn.add_row(*(row[at] for at in kept))
    console.print(drawn)


def notices(label: str, found: Iterable[Notice]) -> None:
    for notice in found:
        say(f"{label} ({notice.code}): {notice.message}", "yellow")


@contextmanager
def progress_bar(client: Client) -> Iterator[None]:
    """Follows whichever job the client is waiting for."""
    errors = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task("uploading and reading", total=None)

        def show(job: Job) -> None:
            bar.update(task, description=job.stage or job.status, total=1, completed=job.progress)

        client.on_progress = show
        try:
            yield
        finally:
            client.on_progress = None
