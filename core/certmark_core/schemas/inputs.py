"""The `certify_inputs` job: its request and its result."""

import math
import re
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from certmark_core.schemas.base import Norm, Notice, Probability, Schema, Seed, is_unset
from certmark_core.schemas.datasets import Matching
from certmark_core.schemas.spec import Guarantee, Id, JobSpec, Referent, Verdict
from certmark_core.schemas.statement import OptionalBasis
from certmark_core.schemas.typed_lists import split_numbers

MAX_INPUTS = 100_000
_LEAST_EPSILON, _MOST_EPSILON = 1e-12, 1e12
_SMOOTHING_DEFAULTS = {"samples": 1_000, "alpha": 0.001}
_ONLY_FOR_SMOOTHING = ("noise_std", *_SMOOTHING_DEFAULTS)
# Any other setting must keep its default under smoothing, where it would only buy a new seed.
_FOR_BOTH_METHODS = ("method", "model", "dataset", "limit", "sample", "norm", "epsilon", "require")

InputMethod = Literal["bounds", "smoothing"]
Bounds = Literal["best", "ibp", "crown_ibp", "fastlin", "crown", "ibp_linear"]
InputAttack = Literal["pgd", "fgsm", "none"]
Arithmetic = Literal["real", "float32"]
Unit = Literal["std"]
Status = Literal["certified", "falsified", "misclassified", "unknown"]


def _named_attack(value: object) -> object:
    """Accept true, false and null beside the names."""
    if value is None or isinstance(value, bool):
        return "pgd" if value else "none"
    return value


def _quotient(value: object) -> object:
    """Accept `8/255`, which is how radii for images are usually written."""
    if not isinstance(value, str) or "/" not in value:
        return value
    top, _, bottom = value.partition("/")
    try:
        return float(top) / float(bottom)
    except (ValueError, ZeroDivisionError):
        raise ValueError("give a number, or a fraction such as 8/255") from None


OR_FRACTION = BeforeValidator(_quotient)


def _one_or_several(value: object) -> object:
    """`0.1` and `[0.1]` are one number. Each item of `2/255,4/255` may be a fraction."""
    if isinstance(value, str):
        if re.fullmatch(r"\s*\d+,\d+\s*", value):
            raise ValueError("write decimals with a point, and a list of two like 2.0,150.0")
        value = split_numbers(re.sub(r"\s*/\s*", "/", value))
    if not isinstance(value, list | tuple):
        return value
    return _quotient(value[0]) if len(value) == 1 else [_quotient(each) for each in value]


def _checked_epsilon(epsilon: float | tuple[float, ...]) -> float | tuple[float, ...]:
    moving = [each for each in (epsilon if isinstance(epsilon, tuple) else (epsilon,)) if each]
    if not moving or min(moving) < _LEAST_EPSILON or max(moving) > _MOST_EPSILON:
        raise ValueError(
            f"give a number from {_LEAST_EPSILON:g} to {_MOST_EPSILON:g}; in a list, some may be 0"
        )
    return tuple(map(abs, epsilon)) if isinstance(epsilon, tuple) else epsilon  # −0 is 0.


Epsilon = Annotated[
    float | tuple[float, ...], BeforeValidator(_one_or_several), AfterValidator(_checked_epsilon)
]


def full_radius(epsilon: float | tuple[float, ...]) -> float:
    """The radius of a certified input. Where `epsilon` is a list, a radius is a share of it."""
    return 1.0 if isinstance(epsilon, tuple) else epsilon


class InputRequirement(Schema):
    """What a pass needs."""

    accuracy: float = Field(gt=0, le=1, description="The least certified share of the inputs.")
    radius: Annotated[float | None, OR_FRACTION] = Field(
        None, ge=0, le=1e12, description="`epsilon` if left out."
    )


class CertifyInputs(JobSpec):
    """Prove that a model's answers survive every small change to its inputs."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "dataset": "dataset"}

    kind: Literal["certify_inputs"] = "certify_inputs"
    model: Id
    dataset: Id
    limit: int | None = Field(
        None, ge=1, le=MAX_INPUTS, description="Take only this many inputs, from the first."
    )
    sample: int | None = Field(
        None,
        ge=1,
        le=MAX_INPUTS,
        exclude_if=is_unset,
        description="Take only this many inputs, which the service draws at random.",
    )
    norm: Norm = Field(math.inf, description="The norm in which inputs move: 1 or more, or `inf`.")
    epsilon: Epsilon = Field(
        description="The radius to certify, before normalisation: 0.1 or 8/255. In l∞, also one "
        "value for each channel or feature."
    )
    unit: Unit | None = Field(
        None,
        exclude_if=is_unset,
        description="`std`: in l∞, `epsilon` counts standard deviations of each feature.",
    )
    bounds: Bounds = Field("best", description="`best` tries each method, cheapest first.")
    tune_steps: int = Field(
        0, ge=0, le=200, description="For sigmoid and tanh: steps that tune `crown` to open inputs."
    )
    search: bool = Field(False, description="Find each input's largest radius up to `epsilon`.")
    search_steps: int = Field(
        12, ge=1, le=30, description="The search resolves `epsilon` / 2 to this power."
    )
    attack: Annotated[InputAttack, BeforeValidator(_named_attack)] = Field(
        "pgd", description="How to look for counterexamples to the inputs left open."
    )
    attack_steps: int = Field(30, ge=1, le=1000, description="Steps in each run of PGD.")
    restarts: int = Field(4, ge=1, le=100, description="Runs of PGD for each input.")
    branch: float | None = Field(
        None,
        gt=0,
        le=3600,
        exclude_if=is_unset,
        description="Seconds of branch and bound for each open input, in l∞.",
    )
    exact: float | None = Field(
        None, ge=0, le=3600, description="Seconds of a solver for each open input: ReLU and l∞."
    )
    arithmetic: Arithmetic = Field(
        "real", description="`float32` also covers the worst rounding of any float32 evaluation."
    )
    method: InputMethod | None = Field(
        None,
        exclude_if=is_unset,
        description="`bounds` if left out. `smoothing` certifies a vote over noisy copies.",
    )
    noise_std: Annotated[float | None, OR_FRACTION] = Field(
        None,
        ge=1e-12,
        le=1e12,
        exclude_if=is_unset,
        description="For smoothing: the standard deviation of the noise on each input value.",
    )
    samples: int | None = Field(
        None,
        ge=1,
        le=10_000_000,
        exclude_if=is_unset,
        description="For smoothing: the most noisy copies of each input, 1,000 if left out.",
    )
    alpha: float | None = Field(
        None,
        ge=1e-30,
        le=0.5,
        exclude_if=is_unset,
        description="For smoothing: the chance of a false certificate, 0.001 if left out.",
    )
    require: InputRequirement | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_one_spelling(cls, given: object) -> object:
        """A default that is spelt out must be the same question, for a seed and for a policy."""
        if not isinstance(given, dict) or given.get("method") not in get_args(InputMethod):
            return given
        if given["method"] == "bounds":
            return given | {"method": None}
        return given | {k: v for k, v in _SMOOTHING_DEFAULTS.items() if given.get(k) is None}

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        if self.method is None:
            if given := [name for name in _ONLY_FOR_SMOOTHING if getattr(self, name) is not None]:
                raise ValueError(f"`{given[0]}` goes with the `method` `smoothing`")
            return self
        if self.noise_std is None:
            raise ValueError("smoothing needs `noise_std`: give the one that the model trained on")
        if self.unit or isinstance(self.epsilon, tuple):
            raise ValueError(
                "smoothing adds the same noise to every feature, so it takes no `unit`, and one "
                "number as `epsilon`"
            )
        taken = {*JobSpec.model_fields, *_FOR_BOTH_METHODS, *_ONLY_FOR_SMOOTHING}
        for name, field in type(self).model_fields.items():
            if name not in taken and getattr(self, name) != field.default:
                raise ValueError(f"`{name}` is a setting of bounds; leave it out for smoothing")
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.limit and self.sample:
            raise ValueError("give `limit` or `sample`, not both")
        is_list = isinstance(self.epsilon, tuple)
        if (is_list or self.unit) and self.norm != math.inf:
            raise ValueError('`unit`, and a list as `epsilon`, need the norm "inf"')
        if is_list and self.unit:
            raise ValueError("with `unit`, `epsilon` is one number")
        if is_list and self.require and self.require.radius is not None:
            raise ValueError("a list as `epsilon` is required whole, so leave `radius` out")
        if self.require and (self.require.radius or 0) > full_radius(self.epsilon):
            raise ValueError("no radius exceeds `epsilon`, so raise it to the required `radius`")
        if (self.exact or self.branch) and self.norm != math.inf:
            name = "exact" if self.exact else "branch"
            raise ValueError(f'`{name}` needs the norm "inf"; leave it out for other norms')
        if self.exact and self.arithmetic != "real":
            raise ValueError("`exact` proves in real arithmetic; leave it or `arithmetic` out")
        return self


class InputFinding(Schema):
    """The label wins at every point of the range that is strictly nearer than `radius`.

    For a `certified` input, it wins at exactly `epsilon` too. The radius is in the job's `unit`,
    or is a share of an `epsilon` that is a list. Under smoothing this is said of the smoothed
    model, and the label won in `hits` of `draws` noisy copies.
    """

    radius: NonNegativeFloat
    status: Status
    hits: NonNegativeInt | None = Field(None, exclude_if=is_unset)
    draws: PositiveInt | None = Field(None, exclude_if=is_unset)


class Smoothing(Schema):
    """The smoothed model that a result is about, and how its votes were drawn."""

    noise_std: PositiveFloat
    alpha: Probability = Field(description="The chance that any radius of the result is too large.")
    looks: tuple[PositiveInt, ...] = Field(description="The draws at which an input may stop.")
    dimension: PositiveInt = Field(description="The values in one input.")
    sampler: PositiveInt


class Coverage(Schema):
    """How the rows that `limit` or `sample` took stand to the whole data set."""

    rows: PositiveInt = Field(description="In the whole set.")
    classes: PositiveInt = Field(description="In the whole set.")
    classes_taken: PositiveInt
    labels_taken: tuple[int, ...] | None = Field(description="Shown to an owner's key only.")
    is_easy: bool = Field(
        description="One constant answer would meet the requirement on these rows, and not on all."
    )


class InputCurvePoint(Schema):
    radius: NonNegativeFloat
    accuracy: Probability


class InputFigures(Schema):
    """What follows from the findings. Every share is of all inputs, misclassified ones included."""

    clean_accuracy: Probability
    certified_accuracy: Probability = Field(description="At `epsilon`.")
    attacked_accuracy: Probability | None = Field(
        description="Correct, with no counterexample found. Null if nothing looked for one."
    )
    mean_radius: NonNegativeFloat
    counts: dict[Status, NonNegativeInt]
    curve: tuple[InputCurvePoint, ...]
    verdict: Verdict | None


class InputsResult(InputFigures):
    guarantee: Guarantee
    method: InputMethod | None = Field(None, exclude_if=is_unset)
    smoothing: Smoothing | None = Field(None, exclude_if=is_unset)
    norm: Norm
    epsilon: float | tuple[float, ...]
    unit: Unit | None = Field(None, exclude_if=is_unset)
    deviations: tuple[NonNegativeFloat, ...] | None = Field(
        None, exclude_if=is_unset, description="With `unit`: of each channel or feature."
    )
    widths: tuple[NonNegativeFloat, ...] | None = Field(
        None,
        exclude_if=is_unset,
        description="With `unit` or a list: how far each channel or feature moves at `epsilon`.",
    )
    input_range: tuple[float, ...] | Literal["none"]
    bounds: tuple[Bounds, ...] = Field(description="The methods that were available to each input.")
    bound_calls: NonNegativeInt = Field(description="Bound computations, summed over the inputs.")
    certified_by_solver: NonNegativeInt = Field(description="Inputs whose proof is `exact`'s.")
    certified_by_branching: NonNegativeInt | None = Field(
        None, exclude_if=is_unset, description="Inputs whose proof is `branch`'s."
    )
    inputs: tuple[InputFinding, ...] = Field(min_length=1)
    arithmetic: Arithmetic
    device: str
    precision: str
    coverage: Coverage | None = Field(None, exclude_if=is_unset, description="If rows were left.")
    seed: Seed | None = Field(None, exclude_if=is_unset, description="Of a `sample`, or noise.")
    matching: Matching | None = Field(None, exclude_if=is_unset)
    basis: OptionalBasis = None
    warnings: tuple[Notice, ...]
