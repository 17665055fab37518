"""Ren et al.'s study: three schemes, five methods, three norms, noise levels and three attacks."""

import math
from collections.abc import Iterator
from typing import Any

from benchmarks.watermarking import processor_seconds

from certmark import Client
from experiments.studies import Study, Uploaded

SCHEMES = ("content", "noise", "unrelated")
NORMS = (2.0, 3.0, math.inf)
ATTACKS = ("finetune", "distill_hard", "distill_soft")
SAMPLING = ("mollifier", "randomized_smoothing", "certified_watermarks")

Row = dict[str, Any]


def _settings(study: Study, embedded_std: float) -> Iterator[Row]:
    """Gaussian counts and interval radii do not depend on the norm, so one job serves all three."""
    for level in study.noise_levels:
        sampled = {"noise_std": float(f"{level * embedded_std:.2g}"), "samples": study.samples}
        yield from ({"method": "mollifier", "norm": norm, **sampled} for norm in NORMS)
        yield from ({"method": method, "norm": 2.0, **sampled} for method in SAMPLING[1:])
    yield from ({"method": "approximate", "norm": norm} for norm in NORMS)
    yield from ({"method": "approximate", "norm": 2.0, "a": a} for a in (0.5, 8))
    yield {"method": "interval", "norm": math.inf}
    # The paper's own setting.
    yield {"method": "mollifier", "norm": math.inf, "sigma": 1.0, "samples": 50}


def _certify(client: Client, ids: Row, settings: Row) -> Iterator[Row]:
    start = processor_seconds()
    job = client.certify_watermark(**ids, **settings)
    seconds, result = processor_seconds() - start, job.result
    is_gaussian = result.noise == "gaussian"
    for norm in NORMS if is_gaussian or result.method == "interval" else (result.norm,):
        factor = result.dimension ** (1 / norm - 1 / 2) if is_gaussian else 1
        yield {
            "method": result.method,
            "norm": str(norm),
            "noise_std": result.noise_std,
            "sigma": settings.get("sigma"),
            "a": settings.get("a"),
            "median": factor * result.median_radius,
            "published": result.median_published_radius,
            "ownership": factor * (result.ownership_radius or 0),
            "radii": sorted(factor * (trigger.radius or 0) for trigger in result.triggers),
            "published_radii": sorted(t.published_radius or 0 for t in result.triggers),
            "seconds": seconds,
            "certificate": job.certificate,
        }


def _scheme(client: Client, study: Study, scheme: str, data: Row, start: Row) -> Row:
    shape = {"model": start["model"]} if scheme == "unrelated" else {"source": data["dataset"]}
    triggers = client.make_triggers(scheme=scheme, count=study.triggers, **shape).result.dataset
    began = processor_seconds()
    embedded = client.embed(
        **start, **data, triggers=triggers, epochs=study.epochs, noise_std=study.noise_std
    ).result
    found = {"embedding": embedded.model_dump(mode="json"), "seconds": processor_seconds() - began}
    ids = {"model": embedded.model, "triggers": triggers}
    settings = _settings(study, embedded.noise_std or 0)
    rows = [row for each in settings for row in _certify(client, ids, each)]
    in_l2 = [row for row in rows if row["method"] == "mollifier" and row["norm"] == "2.0"]
    certificate = max(in_l2, key=lambda row: row["ownership"])["certificate"]
    attacks = {
        attack: client.attack(
            **ids,
            **data,
            attack=attack,
            certificate=certificate,
            epochs=study.attack_epochs,
            freeze_buffers=True,
        )
        .result.steps[-1]
        .model_dump(mode="json")
        for attack in ATTACKS
    }
    return found | {"certified": rows, "attacks": attacks}


def run(client: Client, study: Study, start: Uploaded) -> dict[str, Row]:
    """Every figure, by scheme."""
    model = {"model": start.model}
    return {scheme: _scheme(client, study, scheme, start.data, model) for scheme in SCHEMES}
