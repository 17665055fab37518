"""The `attack` job: its request and its result."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from certmark_core.schemas.base import Name, Norm, Notice, Probability, Schema, is_unset
from certmark_core.schemas.models import lower_case
from certmark_core.schemas.spec import Guarantee, Id, Referent
from certmark_core.schemas.training import SettingsUsed, TrainingSettings
from certmark_core.schemas.typed_lists import split_numbers

MAX_ATTACK_STEPS = 100

AttackName = Literal[
    "finetune",
    "distill_hard",
    "distill_soft",
    "prune",
    "quantize",
    "gradient",
    "disguise",
    "subtract",
    "extract",
]
TRAINING_ATTACKS = ("finetune", "distill_hard", "distill_soft", "extract")

_ATTACKS_OF_FIELD = {
    **dict.fromkeys(("epochs", "batch_size", "learning_rate"), TRAINING_ATTACKS),
    **dict.fromkeys(("radius", "iterations", "target_class"), ("gradient",)),
    "temperature": ("distill_soft",),
    "sparsity": ("prune",),
    "bits": ("quantize",),
    **dict.fromkeys(("amount", "with_key"), ("subtract",)),
    **dict.fromkeys(("student", "labels_only"), ("extract",)),
}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, int | float) else split_numbers(value)


class Attack(TrainingSettings):
    """Do what a thief would do to a marked model, and show what is left of its marks."""

    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "triggers": "dataset",
        "dataset": "dataset",
        "test_dataset": "dataset",
        "certificate": "certificate",
        "fingerprint": "fingerprint",
    }

    kind: Literal["attack"] = "attack"
    model: Id = Field(description="The watermarked model.")
    triggers: Id | None = Field(None, description="Its trigger set.")
    fingerprint: Id | None = Field(None, exclude_if=is_unset, description="Its fingerprint.")
    dataset: Id | None = Field(None, description="The attacker's data, for attacks that train.")
    attack: AttackName = Field("finetune", description="How the weights are changed.")
    certificate: Id | None = Field(None, description="The model's own, to compare each step with.")
    parameters: tuple[Name, ...] | None = Field(
        None, min_length=1, max_length=1000, description="Patterns over the weights to change."
    )
    norm: Norm | None = Field(
        None, description="Of `radius` and each `distance`; the certificate's, or else 2."
    )
    temperature: float | None = Field(
        None, ge=0.01, le=1000, description="For `distill_soft`; 1 if left out."
    )
    sparsity: Annotated[tuple[Probability, ...] | None, BeforeValidator(_as_list)] = Field(
        None,
        min_length=1,
        max_length=MAX_ATTACK_STEPS,
        description="For `prune`: the share of weights set to 0, at each step.",
    )
    bits: Annotated[
        tuple[Annotated[int, Field(ge=2, le=16)], ...] | None, BeforeValidator(_as_list)
    ] = Field(
        None,
        min_length=1,
        max_length=MAX_ATTACK_STEPS,
        description="For `quantize`: the bits per weight, at each step.",
    )
    radius: float | None = Field(
        None,
        ge=1e-20,
        le=1e12,
        description="For `gradient`: its ball; the certificate's if left out.",
    )
    iterations: int | None = Field(
        None, ge=1, le=100_000, description="For `gradient`; 200 if left out."
    )
    target_class: NonNegativeInt | None = Field(
        None, description="For `gradient`: where it sends the triggers; chosen if left out."
    )
    amount: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1e3)], ...] | None, BeforeValidator(_as_list)
    ] = Field(
        None,
        min_length=1,
        max_length=MAX_ATTACK_STEPS,
        exclude_if=is_unset,
        description="For `subtract`, at each step: how many times its estimate it takes away, or "
        "with the key how many radii it moves.",
    )
    with_key: bool | None = Field(
        None, exclude_if=is_unset, description="For `subtract`: the attacker has the key."
    )
    student: Annotated[Name | None, BeforeValidator(lower_case)] = Field(
        None,
        exclude_if=is_unset,
        description="For `extract`: the new network's architecture; the model's own if left out.",
    )
    labels_only: bool | None = Field(
        None, exclude_if=is_unset, description="For `extract`: the thief sees classes, not scores."
    )

    @model_validator(mode="after")
    def _suits_the_attack(self) -> Self:
        if self.attack == "gradient" and self.triggers is None:
            raise ValueError("`gradient` aims at `triggers`; for a fingerprint, use `subtract`")
        if self.parameters is not None and (
            self.with_key or self.attack in ("disguise", "extract")
        ):
            raise ValueError("this attack chooses its own weights, and takes no `parameters`")
        if self.with_key and self.fingerprint is None:
            raise ValueError("`with_key` needs a `fingerprint`")
        for field, attacks in _ATTACKS_OF_FIELD.items():
            if getattr(self, field) is not None and self.attack not in attacks:
                raise ValueError(f"the attack `{self.attack}` takes no `{field}`")
        if self.attack in TRAINING_ATTACKS and self.dataset is None:
            raise ValueError(f"the attack `{self.attack}` needs a `dataset` to train on")
        if self.attack == "gradient" and self.radius is None and self.certificate is None:
            raise ValueError(
                "the attack `gradient` needs a `radius`, or a `certificate` to give one"
            )
        return self


class CertifiedBall(Schema):
    """The changes that a certificate covers: to `perturbed` alone, and shorter than `radius`."""

    radius: NonNegativeFloat
    radius_name: Literal["ownership_radius", "median_radius", "radius"]
    norm: Norm
    guarantee: Guarantee
    perturbed: tuple[str, ...]


def is_within(distance: float, radius: float) -> bool:
    """By more than the error of a float64 norm, so that rounding never puts a step inside."""
    return distance * (1 + 1e-11) < radius


class AttackStep(Schema):
    """The model at one point. One of the first five fields says which, according to the attack.

    With a fingerprint's radius, the distances are those of its marked weights. After `extract`
    there are none, since the student shares no weight with the model.
    """

    epoch: float | None = None
    iteration: int | None = None
    sparsity: float | None = None
    bits: int | None = None
    amount: float | None = Field(None, exclude_if=is_unset)
    test_accuracy: Probability | None
    trigger_accuracy: Probability | None = None
    matches: NonNegativeInt | None = Field(None, description="The triggers that keep their label.")
    score: float | None = Field(
        None, exclude_if=is_unset, description="The fingerprint's, in the `values` view."
    )
    distance: NonNegativeFloat | None = Field(description="How far the weights moved, in `norm`.")
    distance_l2: NonNegativeFloat | None
    distance_linf: NonNegativeFloat | None
    buffers_changed: bool
    fixed_changed: bool | None = Field(description="A tensor that the certificate holds fixed.")
    certified_radius: NonNegativeFloat | None
    inside_certificate: bool | None


class AttackResult(Schema):
    model: str | None = Field(None, description="The id of the model at the last step.")
    attack: AttackName
    norm: Norm
    before: AttackStep
    steps: tuple[AttackStep, ...]
    accuracy_on: Literal["test_dataset", "dataset"] | None
    certified: CertifiedBall | None
    training: SettingsUsed | None = Field(None, description="For the attacks that train.")
    radius: float | None = Field(None, description="The ball of `gradient`.")
    target_class: int | None = None
    threshold: float | None = Field(
        None, exclude_if=is_unset, description="The score that a detection needs."
    )
    warnings: tuple[Notice, ...]
