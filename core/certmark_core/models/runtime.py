"""Run a model's file in ONNX Runtime or PyTorch, to check our own reading of it against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.data.tokens import PADDING
from certmark_core.graph.graph import Graph
from certmark_core.models.folder.files import Folder
from certmark_core.models.formats import sort_files
from certmark_core.models.model import normalised
from certmark_core.models.single_output import cut_of
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import is_folder

_BATCH_VALUES, _MOST_ROWS = 1 << 20, 256
_TEXTS_TOGETHER = 8


class CannotRunError(Exception):
    """The runtime does not take the file. The text is its reason."""


@dataclass
class Runtime:
    """`graph` is our reading of the file. It gives the normalisation and any threshold.

    For a text model, `run` takes ids and a mask. `prepare` takes raw inputs and our normalisation
    of them to what the model's own image processor gives. With `is_alone`, each text is sent
    unpadded, beside copies of itself if the batch is fixed.
    """

    name: str
    graph: Graph
    run: Callable[..., Tensor]
    batch: int | None
    run_labels: Callable[..., Tensor] | None = None
    prepare: Callable[[Tensor, Tensor], Tensor] | None = None
    is_alone: bool = False

    @property
    def ways(self) -> list["Runtime"]:
        """A text is sent alone or is padded to the longest of a batch, and both must agree."""
        if (tokens := self.graph.tokens) is None or (self.batch and tokens.is_fixed):
            return [self]
        alone = replace(self, batch=self.batch or 1, is_alone=True)
        together = replace(self, batch=self.batch or _TEXTS_TOGETHER)
        return [alone] if self.batch == 1 else [alone, together]

    def outputs(self, x: Tensor) -> Tensor:
        """Float64 outputs for raw inputs, after any softmax or sigmoid.

        A single output y becomes (t, y), where t is the value above which class 1 wins.
        """
        rows = self._rows(self.run, x)
        if (cut := cut_of(self.graph)) is not None:
            rows = torch.nn.functional.pad(rows, (1, 0), value=cut)
        return rows

    def labels(self, x: Tensor) -> Tensor | None:
        """The class that the file's label output gives each raw input, if it has one."""
        return self._rows(self.run_labels, x)[:, 0].long() if self.run_labels else None

    def takes_two(self, x: Tensor) -> bool:
        """Whether it runs on a batch of two copies of the first input."""
        try:
            replace(self, batch=2).outputs(x[:1])
        except CannotRunError:
            return False
        return True

    def _rows(self, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        taken = normalised(self.graph, x.cpu())
        if self.prepare:
            taken = self.prepare(x.cpu(), taken)
        size = self.batch or max(1, min(_MOST_ROWS, _BATCH_VALUES // x[0].numel()))
        parts = taken.split(1 if self.is_alone else size)
        try:
            rows = torch.cat([self._batch(run, part) for part in parts])
        except CannotRunError:
            if self.batch is not None:
                raise
            # The reader accepts a file that calls its batch open, yet runs at size one alone.
            self.batch = 1
            return self._rows(run, x)
        return rows.to(x.device)

    def _batch(self, run: Callable[..., Tensor], part: Tensor) -> Tensor:
        filled = part[torch.arange(self.batch or len(part)) % len(part)]
        try:
            return run(*self._arguments(filled)).double().reshape(len(filled), -1)[: len(part)]
        except MemoryError:
            raise
        except Exception as error:
            raise _cannot_run(error) from error

    def _arguments(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.graph.tokens is None:
            return (x,)
        longest, lengths = int((x != PADDING).sum(1).max()), self.graph.lengths
        # Triggers are all of one length, so a batch of them is given some padding to show.
        wanted = max(lengths) if self.graph.tokens.is_fixed else longest + (not self.is_alone)
        x = F.pad(x, (0, min(wanted, max(lengths)) - x.shape[1]), value=PADDING).long()
        return x.where(x != PADDING, self.graph.tokens.pad), (x != PADDING).long()


def open_runtime(
    files: Sequence[NamedFile], graph: Graph, *, with_its_weights: bool = False
) -> Runtime | None:
    """None for weights that have no runtime of their own, since their network is ours.

    `with_its_weights` runs the file with the graph's weights in place of those that it stores.
    """
    weights, rank = graph.weights if with_its_weights else {}, len(graph.input_shape)
    folder = Folder.of(files) if is_folder(file.name for file in files) else None
    try:
        if folder and not folder.is_onnx:
            from certmark_core.models.folder.reading import open_library

            name, run = open_library(folder, graph, weights)
            return Runtime(name, graph, run, None)
        upload = sort_files(folder.weights if folder else files)
        if upload.format == "onnx":
            from certmark_core.models.onnx.runtime_process import NAME
            from certmark_core.models.onnx.session import open_session

            return Runtime(NAME, graph, *open_session(upload.main, upload.others, weights, rank))
        if upload.format == "pt2" and not upload.others:
            from certmark_core.models.pt2.replay import open_program

            name = f"the operators of PyTorch {torch.__version__}"
            return Runtime(name, graph, *open_program(upload.main, weights, rank))
    except (MemoryError, OSError, ImportError):
        raise
    except Exception as error:  # Each runtime has error types of its own.
        raise _cannot_run(error) from error
    return None


def with_processor(runtime: Runtime, files: Sequence[NamedFile]) -> Runtime:
    """It then sends pictures through their folder's own image processor, if there is one."""
    if not is_folder(file.name for file in files):
        return runtime
    from certmark_core.models.folder.processors import as_served, loaded

    found = loaded(Folder.of(files), runtime.graph.input_shape)
    return replace(runtime, prepare=partial(as_served, found[0])) if found else runtime


def _cannot_run(error: Exception) -> CannotRunError:
    return CannotRunError(printable(str(error).strip().partition("\n")[0], 300))
