"""Before anything is signed, hold our outputs on the job's own inputs against other evaluations."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from certmark_core.claims.departures import departures_of
from certmark_core.data.dataset import Dataset
from certmark_core.graph import agreement, open_batch
from certmark_core.graph.hits import batch_size, margin_of, scores, with_head
from certmark_core.graph.interpreter import Rules, interpret
from certmark_core.graph.text_graph import FIX_THE_LENGTH
from certmark_core.jobs.protocol import Inputs
from certmark_core.models.folder.tokenizer import require_same_ids
from certmark_core.models.model import Model
from certmark_core.models.runtime import CannotRunError, Runtime, open_runtime, with_processor
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.statement import Basis
from certmark_core.smoothing.cross_check import kernel_error, spread
from certmark_core.smoothing.selection import Selection

PLAIN = "certmark's plain interpreter in float64"
UNDER_NOISE = "under noise, "

_PLAIN_ROWS, _LONE_ROWS, _MOVED_ROWS = 4, 4, 16
# The weights are moved by a few times this share of their root mean square.
_MOVE = 0.01
# However a network magnifies rounding, no larger share of its scores is put down to that.
_MOST_ROUNDING, _MOST_HALF_ROUNDING = 0.01, 0.25
# Below these, a probability has lost its digits.
_LEAST_PROBABILITY, _LEAST_HALF_PROBABILITY = 1e-30, 1e-4


class SecondOpinion:
    """`basis` says what the model is compared with. `x` are a few inputs to try the runtime on.

    Unless it `takes_raw` inputs, the model is one without its folder's normalisation.
    """

    def __init__(
        self, model: Model, files: Sequence[NamedFile], x: Tensor, *, takes_raw: bool = True
    ) -> None:
        self._graph, self._files, self._device = model.graph.to(x.device), files, x.device
        departures = departures_of(model.info.model_dump())
        codes = {departure.code for departure in departures}
        self._is_coarse = "precision_changed" in codes
        self._runtime: Runtime | None = None
        try:
            # In training mode the runtime computes something else, as the claim says.
            runtime = None if "evaluation_mode" in codes else open_runtime(files, model.graph)
            if runtime is not None:
                if takes_raw and codes.isdisjoint(("resized_first", "normalisation_replaced")):
                    runtime = with_processor(runtime, files)
                runtime.ways[0].outputs(x[:2])
                # An optimiser may drop the very node at which a larger batch would fail.
                if open_batch.ONE_AT_A_TIME in model.info.warnings and runtime.takes_two(x):
                    raise open_batch.dependent("it runs at size two, where its shapes do not fit")
            self._runtime = runtime
        except CannotRunError as error:
            message = f"its own runtime could not run the file, to confirm our reading ({error})"
            others = (each for each in departures if each.code != "no_runtime")
            departures = (*others, Notice(code="no_runtime", message=message))
        names = (self._runtime.name, PLAIN) if self._runtime else (PLAIN,)
        self.basis = Basis(compared_with=names, departures=departures)

    @classmethod
    def of(cls, inputs: Inputs, x: Tensor) -> Self:
        return cls(inputs.model("model"), inputs.model_source("model")[0], x)

    def require_basis(self, basis: Basis) -> None:
        """A statement names one runtime, so every shard must use the one that its job found."""
        if self.basis.compared_with != basis.compared_with:
            raise InputError(
                "runtime_changed",
                "The workers of this job do not all run the model in the same runtime.",
                "Give every worker the same version of certmark's packages, and submit it again.",
            )

    def require_same_ids(self, triggers: Dataset) -> None:
        """The runtime gets our token ids, so its own tokenizer must give these texts the same."""
        if (tokens := self._graph.tokens) is not None:
            require_same_ids(self._files, tokens, triggers.x)

    def answers(self, x: Tensor) -> Tensor:
        """The class that wins for each input both here and in the runtime, or else −1.

        Raises InputError if the evaluations differ by more than rounding explains.
        """
        ours = self._checked_scores(x)
        best = ours.argmax(1)
        wins = margin_of(ours, best, self._graph.head) > 0
        for runtime in self._runtime.ways if self._runtime else ():
            wins &= self._confirmed(runtime, x, ours.double(), best)
        return torch.where(wins, best, -1)

    def _confirmed(
        self, runtime: Runtime, x: Tensor, ours: Tensor, best: Tensor, when: str = ""
    ) -> Tensor:
        """Where `best` wins in the runtime, whose scores must agree with `ours`.

        Kernels round otherwise for a lone input. So with an open batch a few inputs are also sent
        alone, and all of them if one then loses.
        """
        theirs = self._outputs(runtime, x)
        if when and theirs.isnan().any():
            raise self.disagreement(f"{when}it gives NaN where we get numbers")
        self._require_agreement(x, ours, theirs, when)
        wins = self._wins(runtime, x, theirs, best)
        if runtime.batch is None and len(x) > 1 and wins.any():
            alone, won = replace(runtime, batch=1), wins.nonzero()[:, 0]
            few = won[spread(len(won), _LONE_ROWS)]
            if not self._confirmed(alone, x[few], ours[few], best[few], when).all():
                wins &= self._confirmed(alone, x, ours, best, when)
        return wins

    def outputs(self, x: Tensor) -> Tensor:
        """The runtime's outputs as float64, or ours where there is no runtime.

        Raises InputError as `answers` does.
        """
        ours = self._checked_scores(x).double()
        if self._runtime is None:
            return with_head(self._graph.head, ours)
        for runtime in self._runtime.ways:
            theirs = self._outputs(runtime, x)
            self._require_agreement(x, ours, theirs)
        return theirs

    def leads(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each label's `outputs` less the best other class's, as (N,)."""
        return _leads(self.outputs(x), labels) if len(x) else x.new_zeros(0)

    def _checked_scores(self, x: Tensor) -> Tensor:
        ours = scores(self._graph, x)
        few = spread(len(x), _PLAIN_ROWS)
        gap = agreement.unexplained_gap([ours[few].double()], lambda r: [self._exact(x[few], r)])
        if gap is not None:
            raise kernel_error(gap)
        return ours

    def _wins(self, runtime: Runtime, x: Tensor, theirs: Tensor, best: Tensor) -> Tensor:
        """Where `best` strictly wins in the runtime's scores, and in its label output if any.

        That output must follow the scores.
        """
        wins = _leads(theirs, best) > 0
        try:
            labels = runtime.labels(x)
        except CannotRunError as error:
            raise self.disagreement(f"its label output fails ({error})") from error
        if labels is None:
            return wins
        chosen = theirs.gather(1, labels[:, None])[:, 0]
        if (theirs.amax(1) - chosen > _MOST_ROUNDING * theirs.abs().amax(1).clamp(min=1)).any():
            raise self.disagreement("its label is not the class with the best score")
        return wins & (labels == best)

    def require_same_weights(self, x: Tensor) -> None:
        """Compare again after moving every weight, as a claim about other weights needs.

        A zero weight can hide a misread operator, and a file may use a weight where we do not.
        """
        if self._runtime is None:
            return
        graph = self._graph.to("cpu")
        step = _MOVE * (Selection.of(graph).rms or 1)
        # Equal values stay equal, as copies must, and none crosses zero, as a variance must not.
        moved = {
            name: each + step * (2 + (each / step * 1e3).cos()).copysign(each)
            for name, each in graph.weights.items()
        }
        other, runtime = self._with_weights(moved)
        x = x[spread(len(x), _MOVED_ROWS)]
        ours = scores(other._graph, x).double()
        other._require_agreement(x, ours, other._outputs(runtime, x))

    def lost_hits(
        self, weights: Mapping[str, Tensor], x: Tensor, labels: Tensor, hits: Tensor
    ) -> Tensor:
        """Which of our `hits` under noisy `weights` the runtime does not give.

        Raises InputError if its scores differ from ours by more than rounding explains.
        """
        lost, hits = torch.zeros_like(labels, dtype=torch.bool), hits.to(x.device)
        if self._runtime is None or not hits.any():
            return lost
        other, runtime = self._with_weights({name: each.cpu() for name, each in weights.items()})
        ours = scores(other._graph, x[hits]).double()
        wins = other._confirmed(runtime, x[hits], ours, labels[hits], UNDER_NOISE)
        # In half precision near ties are common, and the claim says that it is about float32.
        if not self._is_coarse:
            lost[hits] = ~wins
        return lost

    def _with_weights(self, weights: dict[str, Tensor]) -> tuple[Self, Runtime]:
        """Our reading and the runtime, each with these weights, which are on the CPU."""
        assert self._runtime is not None
        graph = replace(self._graph.to("cpu"), weights=weights)
        try:
            runtime = open_runtime(self._files, graph, with_its_weights=True)
        except CannotRunError as error:
            how = f"it fails on other weights ({error})"
            raise self.disagreement(how) from error
        assert runtime is not None
        other = copy(self)
        other._graph = graph.to(self._device)
        # The claim is about texts that are sent alone. Padding may well matter at other weights.
        return other, runtime.ways[0]

    def _outputs(self, runtime: Runtime, x: Tensor) -> Tensor:
        try:
            theirs = runtime.outputs(x)
        except CannotRunError as error:
            raise self.disagreement(f"it fails on some of them ({error})") from error
        if theirs.shape[1] != self._graph.classes:
            raise self.disagreement("it gives another number of outputs")
        return theirs

    def _exact(self, x: Tensor, rules: Rules) -> Tensor:
        with torch.inference_mode():
            wide = self._graph.sized_for(x).to(x.device, torch.float64)
            result: Tensor = interpret(wide, rules, x.double(), {})
            return result

    def _comparable(self, outputs: Tensor) -> Tensor:
        """A softmax hides a wrong logit once it saturates, and its logarithm does not."""
        head = self._graph.head
        if head in ("none", "sigmoid"):
            # Runtimes compute a sigmoid to a fixed number of decimal places.
            return outputs + (head == "sigmoid")
        least = _LEAST_HALF_PROBABILITY if self._is_coarse else _LEAST_PROBABILITY
        return (outputs if head == "softmax" else outputs.exp()).clamp(min=least).log() - 1

    def _require_agreement(self, x: Tensor, ours: Tensor, theirs: Tensor, when: str = "") -> None:
        head, theirs = self._graph.head, self._comparable(theirs)
        is_close = agreement.plainly_close(theirs, self._comparable(with_head(head, ours)))
        if is_close.all():
            return
        limits = (
            (agreement.HALF_JITTER, _MOST_HALF_ROUNDING, agreement.HALF_CLOSE)
            if self._is_coarse
            else (agreement.FLOAT32_JITTER, _MOST_ROUNDING)
        )
        for rows in (~is_close).nonzero()[:, 0].split(batch_size(x)):

            def reference(rules: Rules, part: Tensor = x[rows]) -> list[Tensor]:
                return [self._comparable(with_head(head, self._exact(part, rules)))]

            if (gap := agreement.unexplained_gap([theirs[rows]], reference, *limits)) is not None:
                raise self.disagreement(f"{when}its scores differ from ours by up to {gap:.2g}")

    def disagreement(self, how: str) -> InputError:
        runtime, tokens = self.basis.compared_with[0], self._graph.tokens
        may_be_padding = tokens and not tokens.is_fixed and runtime.startswith("ONNX")
        return InputError(
            "runtime_disagrees",
            f"On this job's inputs, the file does not run in {runtime} as certmark reads it: "
            f"{how}. Nothing is certified.",
            f"{FIX_THE_LENGTH} " * bool(may_be_padding)
            + "Try less noise, or a file in float32. " * (self._is_coarse and UNDER_NOISE in how)
            + "Either the model's outputs hang on rounding, as they can in half precision or after "
            "the logarithm of a probability, or certmark misreads it: please report the file. An "
            "export of the logits in float32 avoids the former. `verify-ownership` also takes a "
            "suspect's answers as `predictions`.",
        )


def _leads(outputs: Tensor, labels: Tensor) -> Tensor:
    # A class that has no chance at all has the logarithm −∞.
    return margin_of(outputs.clamp(min=torch.finfo().min), labels)


def saturation_error() -> InputError:
    return InputError(
        "saturated_outputs",
        "For every input whose logits favour its label, the model's own outputs tie or come "
        "within rounding of a tie, after its final sigmoid or softmax.",
        "If that saturates, export the model without it, and deploy that. If the logits are "
        "nearly equal, the model may be untrained.",
    )
