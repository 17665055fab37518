"""A study's figures as Markdown tables and one plot."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from certmark_core.certificates.formatting import figure, percent
from certmark_core.schemas.base import norm_name
from experiments.watermarks import ATTACKS, NORMS, SAMPLING, Row

_METHODS = (*SAMPLING, "approximate", "interval")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _rows(found: Row, method: str, norm: float) -> list[Row]:
    usual = [row for row in found["certified"] if row["sigma"] is None and row["a"] is None]
    return [row for row in usual if (row["method"], row["norm"]) == (method, str(norm))]


def _best(found: Row, method: str, norm: float) -> Row:
    return max(_rows(found, method, norm), key=lambda row: row["median"])


def _embedding(study: dict[str, Row]) -> str:
    return table(
        ("Scheme", "Recipe", "Noise", "Test accuracy", "Triggers", "Processor seconds"),
        (
            (
                scheme,
                (e := found["embedding"])["recipe"],
                figure(e["noise_std"]),
                f"{percent(e['accuracy_before'])} → {percent(e['accuracy_after'])}",
                percent(e["trigger_accuracy"]),
                round(found["seconds"]),
            )
            for scheme, found in study.items()
        ),
    )


def _radii(study: dict[str, Row]) -> str:
    rows = []
    for norm in NORMS:
        for scheme, found in study.items():
            published = max(row["published"] for row in _rows(found, "mollifier", norm))
            medians = [_best(found, method, norm)["median"] for method in _METHODS]
            rows.append((norm_name(norm), scheme, *map(figure, (published, *medians))))
    return table(("Norm", "Scheme", "Published bound", *(f"`{m}`" for m in _METHODS)), rows)


def _noise_levels(study: dict[str, Row]) -> str:
    levels = [_rows(found, "mollifier", 2.0) for found in study.values()]
    rows = [
        (
            figure(at[0]["noise_std"]),
            *(f"{figure(r['median'])} / {figure(r['ownership'])}" for r in at),
        )
        for at in zip(*levels, strict=True)
    ]
    papers = [next(row for row in found["certified"] if row["sigma"]) for found in study.values()]
    label = f"{papers[0]['noise_std']:,.0f} (σ = 1 in l∞)"
    rows.append((label, *(f"{figure(r['median'])} / {figure(r['ownership'])}" for r in papers)))
    return table(("Noise per weight", *study), rows)


def _attacks(study: dict[str, Row]) -> str:
    return table(
        ("Scheme", "Attack", "Test accuracy", "Triggers", "l2 moved", "Ownership radius"),
        (
            (
                scheme,
                f"`{attack}`",
                percent((step := found["attacks"][attack])["test_accuracy"]),
                percent(step["trigger_accuracy"]),
                f"{step['distance']:.2g}",
                figure(step["certified_radius"]),
            )
            for scheme, found in study.items()
            for attack in ATTACKS
        ),
    )


def _seconds(study: dict[str, Row]) -> str:
    def median(method: str) -> str:
        rows = [row for found in study.values() for row in _rows(found, method, 2.0)]
        return f"{statistics.median(row['seconds'] for row in rows):.1f}"

    return table([f"`{method}`" for method in _METHODS], [list(map(median, _METHODS))])


def _constant(study: dict[str, Row]) -> str:
    found = study["unrelated"]
    rows = [*_rows(found, "approximate", 2.0), *(row for row in found["certified"] if row["a"])]
    headings = [f"a = {row['a']:g}" if row["a"] else "Default" for row in rows]
    return table(headings, [[figure(row["published"]) for row in rows]])


def markdown(study: dict[str, Row], image: str) -> str:
    parts = {
        "Embedding:": _embedding(study),
        "Median radius at the best noise level (`approximate` proves nothing):": _radii(study),
        "Certified accuracy of the `unrelated` scheme:": f"![Accuracy against radius]({image})",
        "`mollifier` in l2, as median radius / ownership radius:": _noise_levels(study),
        "The median published radius of `approximate`, for `unrelated`:": _constant(study),
        "Attacks:": _attacks(study),
        "Median processor seconds for a job in l2:": _seconds(study),
    }
    return "\n\n".join(f"{title}\n\n{body}" for title, body in parts.items())


def plot(found: Row, path: Path) -> None:
    """`certified_watermarks` bounds no single trigger, so it has no curve here."""
    drawing = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, norm in zip(drawing.subplots(1, len(NORMS), sharey=True), NORMS, strict=True):
        curves = {"published bound": _best(found, "mollifier", norm)["published_radii"]} | {
            method: _best(found, method, norm)["radii"]
            for method in _METHODS
            if method != "certified_watermarks"
        }
        positive = [radius for radii in curves.values() for radius in radii if radius > 0] or [1]
        grid = np.geomspace(min(positive) / 3, max(positive) * 3, 600)
        for (label, radii), style in zip(curves.items(), ("-", "-", "--", ":", "-"), strict=True):
            axes.semilogx(grid, 100 * (np.array(radii) > grid[:, None]).mean(1), style, label=label)
        axes.set_xlabel(f"{norm_name(norm)} radius")
    drawing.axes[0].set_ylabel("triggers kept, %")
    drawing.legend(
        *drawing.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5
    )
    drawing.savefig(path, dpi=110)
