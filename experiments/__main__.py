"""Rerun the papers' studies, and write their tables. docs/measurements/studies.md has more."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import certmark
from certmark import Client, ModelOptions
from experiments import defences, envelopes, presenting, studies, sweeps, thieves, watermarks
from experiments.studies import Study, Uploaded

SHARED = Path(__file__).resolve().parents[2] / "shared"

PARTS = ("radii", "defences", "sweeps", "thieves")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make experiments ARGS=...", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*studies.NAMES, "envelopes"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--full", action="store_true", help="the paper's sizes, for a GPU")
    parser.add_argument(
        "--folder",
        type=Path,
        default=SHARED if SHARED.is_dir() else None,
        help="with `data` and `models`; what it lacks is fetched through torchvision, or trained",
    )
    parser.add_argument("--out", type=Path, default=Path("build/experiments"))
    parser.add_argument("--limit", type=int, help="test images for `envelopes`; all by default")
    own = parser.add_argument_group("a watermark study of your own")
    own.add_argument("--data", type=Path, help="a folder with one *train* and one *test* data set")
    own.add_argument("--model", type=Path, help="weights to start from; trained here if left out")
    for option in ("architecture", "input-shape", "mean", "std"):
        own.add_argument(f"--{option}")
    own.add_argument("--epochs", type=float, help="of embedding")
    own.add_argument("--samples", type=int, default=1000)
    return parser.parse_args()


def _own_study(arguments: argparse.Namespace) -> Study:
    parts = []
    for part in ("train", "test"):
        found = [path for path in arguments.data.iterdir() if part in path.name.lower()]
        if len(found) != 1:
            raise SystemExit(f"{arguments.data} needs exactly one entry with `{part}` in its name.")
        parts += found
    fields = {
        name: getattr(arguments, name) for name in ("architecture", "input_shape", "mean", "std")
    }
    return Study(
        arguments.data.resolve().name,
        *parts,
        ModelOptions(**fields),
        arguments.model,
        epochs=arguments.epochs,
        samples=arguments.samples,
    )


def _radii(client: Client, study: Study, start: Uploaded, out: Path) -> str:
    found = watermarks.run(client, study, start)
    (out / f"{study.name}.json").write_text(json.dumps(found))
    presenting.plot(found["unrelated"], out / "images" / f"{study.name}.png")
    return presenting.markdown(found, f"images/{study.name}.png")


def _pages(client: Client, arguments: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each page's name and its Markdown."""
    out, folder = arguments.out, arguments.folder
    usual = [*studies.NAMES[: 3 if arguments.full else 2], "envelopes"]
    for name in ["own"] if arguments.data else arguments.only or usual:
        if name == "envelopes":
            if folder is None or not (checkpoints := folder / "models" / "envelope").is_dir():
                yield name, "Not run: it needs the authors' checkpoints, in FOLDER/models/envelope."
            else:
                test = studies.named("mnist", folder, out / "data", is_full=False).test
                yield name, envelopes.run(client, checkpoints, test, arguments.limit)
            continue
        if arguments.data:
            study = _own_study(arguments)
        else:
            study = studies.named(name, folder, out / "data", is_full=arguments.full)
        start = studies.upload(client, study)
        for part in arguments.parts:
            if part == "radii":
                yield study.name, _radii(client, study, start, out)
            else:
                module = {"defences": defences, "sweeps": sweeps, "thieves": thieves}[part]
                yield f"{study.name}-{part}", module.run(client, study, start)


def main() -> None:
    arguments = _arguments()
    for folder in ("images", "data"):
        (arguments.out / folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data, certmark.embedded(data) as client:
        for name, text in _pages(client, arguments):
            (arguments.out / f"{name}.md").write_text(text + "\n", encoding="utf-8")
            print(f"## {name}\n\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
