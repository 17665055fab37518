"""Whether the certificate that an attack cites is about the same things, and covers the move."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from certmark_core.bounds.regions import length
from certmark_core.graph.graph import Graph
from certmark_core.schemas.attack import CertifiedBall, is_within
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.models import ModelInfo, ModelOptions


def certified_ball(predicate: Mapping[str, Any], model_sha256: str) -> CertifiedBall:
    """The ownership radius of a watermark certificate, or its median radius if it has none."""
    if "perturbed" not in predicate or predicate.get("guarantee") in (None, "none"):
        raise InputError(
            "wrong_certificate",
            "This is not a certificate about changes to a model's weights.",
            "Give one from a `certify_watermark` job with `triggers`, or from a "
            "`certify_fingerprint` job with its `fingerprint`.",
        )
    require_same_model(predicate, model_sha256)
    name = "median_radius" if predicate.get("ownership_radius") is None else "ownership_radius"
    fields = {field: predicate[field] for field in ("norm", "guarantee", "perturbed")}
    return CertifiedBall(radius=predicate[name], radius_name=name, **fields)


def require_same_model(predicate: Mapping[str, Any], model_sha256: str) -> None:
    if predicate["model"]["sha256"] != model_sha256:
        raise InputError(
            "wrong_certificate",
            "The certificate is for another model.",
            "Certify this model first, or attack the one that the certificate names.",
        )


def require_same_subject(
    predicate: Mapping[str, Any], options: ModelOptions, info: ModelInfo, files: Sequence[NamedFile]
) -> None:
    """Refuse a certificate for another reading of the model, or for other triggers than `files`.

    The same file is another model under another activation or normalisation.
    """
    ours = options.model_dump(mode="json", include={"mean", "std", "checkpoint_key"})
    ours |= info.model_dump(mode="json", include={"architecture", "activation", "input_shape"})
    cited = predicate["model"]["read_as"]
    if differing := [f"`{name}`" for name, value in ours.items() if cited.get(name) != value]:
        raise InputError(
            "wrong_certificate",
            f"The certificate is for this file, but read with another {', '.join(differing)}.",
            "Give the model's id, or the options in the certificate's `read_as`.",
        )
    cited = predicate.get("datasets", {}).get("triggers")
    digests = {file_sha256(file.path) for file in files}
    if cited is not None and {file["sha256"] for file in cited["files"]} != digests:
        raise InputError(
            "wrong_certificate",
            "The certificate is for another trigger set.",
            "Give the `triggers` that the certificate names, or certify these first.",
        )


def movement(
    original: Graph, attacked: Graph, norm: float, ball: CertifiedBall | None
) -> dict[str, Any]:
    """The fields of an `AttackStep` that compare the two models."""
    # A fingerprint's radius is about its marked weights, whatever happens to the others.
    is_fingerprint = ball is not None and ball.radius_name == "radius"
    change = torch.cat(
        [
            (attacked.weights[name].double() - weight.double()).reshape(-1)
            for name, weight in original.weights.items()
            if ball is None or not is_fingerprint or name in ball.perturbed
        ]
    )
    before, after = original.tensors, attacked.tensors
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    figures = {
        "distance": float(length(change, norm)),
        "distance_l2": float(length(change, 2)),
        "distance_linf": float(length(change, math.inf)),
        "buffers_changed": not changed.isdisjoint(original.buffers),
    }
    if ball is None:
        return figures | dict.fromkeys(("fixed_changed", "certified_radius", "inside_certificate"))
    fixed_changed = not (is_fingerprint or changed.issubset(ball.perturbed))
    near = is_within(float(length(change, ball.norm)), ball.radius)
    return figures | {
        "fixed_changed": fixed_changed,
        "certified_radius": ball.radius,
        "inside_certificate": near and not fixed_changed,
    }


def apart(ball: CertifiedBall | None) -> dict[str, Any]:
    """`movement`, for a new network. No certificate covers one."""
    return dict.fromkeys(("distance", "distance_l2", "distance_linf", "fixed_changed")) | {
        "buffers_changed": False,
        "certified_radius": ball and ball.radius,
        "inside_certificate": None if ball is None else False,
    }
