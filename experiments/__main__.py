"""Rerun the papers' studies. With no `--data`, these are the three in docs/experiments.md."""

import argparse
import json
import tempfile
from pathlib import Path

import certmark
from certmark import Client, ModelOptions
from experiments import envelopes, presenting, watermarks
from experiments.watermarks import Study

SHARED = Path(__file__).resolve().parents[2] / "shared"

STUDIES = {
    "mnist": Study(
        "mnist",
        SHARED / "data" / "mnist-train.npz",
        SHARED / "data" / "mnist-test.npz",
        ModelOptions(architecture="cnn"),
        SHARED / "models" / "watermarked" / "unmarked.safetensors",
        attack_epochs=0.5,
    ),
    "cifar10": Study(
        "cifar10",
        SHARED / "data" / "cifar10-train.npz",
        SHARED / "data" / "cifar10-test.npz",
        ModelOptions(
            architecture="resnet20", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
        ),
        SHARED / "models" / "cifar10-resnet20.th",
        triggers=24,
        epochs=2,
        samples=100,
        noise_levels=(0.5, 1),
        attack_epochs=0.15,
    ),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make experiments ARGS=...", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*STUDIES, "envelopes"])
    parser.add_argument("--out", type=Path, default=Path("build/experiments"))
    parser.add_argument("--limit", type=int, help="test images for `envelopes`; all by default")
    own = parser.add_argument_group("a watermark study of your own")
    own.add_argument("--data", type=Path, help="a folder with one *train* and one *test* data set")
    own.add_argument("--model", type=Path, help="weights to start from; trained here if left out")
    for option in ("architecture", "input-shape", "mean", "std"):
        own.add_argument(f"--{option}")
    own.add_argument("--epochs", type=float, help="of embedding")
    own.add_argument("--samples", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.data is None and not SHARED.is_dir():
        parser.error(f"there is no {SHARED}, so give --data and --architecture")
    return arguments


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


def _watermark_study(client: Client, study: Study, out: Path) -> str:
    found = watermarks.run(client, study)
    (out / f"{study.name}.json").write_text(json.dumps(found))
    presenting.plot(found["unrelated"], out / "images" / f"{study.name}.png")
    return presenting.markdown(found, f"images/{study.name}.png")


def main() -> None:
    arguments = _arguments()
    studies = STUDIES if arguments.data is None else {(own := _own_study(arguments)).name: own}
    names = list(studies) if arguments.data else arguments.only or [*studies, "envelopes"]
    (arguments.out / "images").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data, certmark.embedded(data) as client:
        for name in names:
            if name in studies:
                text = _watermark_study(client, studies[name], arguments.out)
            else:
                test = SHARED / "data" / "mnist-test.npz"
                text = envelopes.run(client, SHARED / "models" / "envelope", test, arguments.limit)
            (arguments.out / f"{name}.md").write_text(text + "\n", encoding="utf-8")
            print(f"## {name}\n\n{text}\n")


if __name__ == "__main__":
    main()
