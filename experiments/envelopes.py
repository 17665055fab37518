"""Liu et al.'s table, for their published checkpoints, at l∞ ε = 0.1 on MNIST."""

from pathlib import Path

from certmark import Client, ModelOptions
from experiments.presenting import table

# Architecture, activation, and the published percentage uncertified and mean radius.
CHECKPOINTS = {
    "mnist-mlp-relu-per": ("mlp", "relu", 11.71, 0.0935),
    "mnist-cnn-per": ("cnn", "relu", 5.13, 0.0965),
    "mnist-cnn-ibp": ("cnn", "relu", 23.89, 0.0872),
    "mnist-cnn-adversarial": ("cnn", "relu", 91.91, 0.0189),
    "mnist-mlp-sigmoid-per": ("mlp", "sigmoid", 12.15, 0.0930),
    "mnist-mlp-tanh-per": ("mlp", "tanh", 11.55, 0.0934),
}
# Each activation's `bounds` and `tune_steps`.
BOUNDS = {"relu": ("fastlin", 0), "sigmoid": ("crown", 0), "tanh": ("crown", 40)}


def run(client: Client, checkpoints: Path, test: Path, limit: int | None) -> str:
    dataset, rows = client.upload_dataset(test).id, []
    for name, (architecture, activation, uncertified, radius) in CHECKPOINTS.items():
        options = ModelOptions(architecture=architecture, activation=activation)
        bounds, steps = BOUNDS[activation]
        result = client.certify_inputs(
            model=client.upload_model(checkpoints / f"{name}.ckpt", options).id,
            dataset=dataset,
            limit=limit,
            epsilon=0.1,
            bounds=bounds,
            tune_steps=steps,
            attack="none",
        ).result
        rows.append(
            (
                f"`{name}`",
                f"`{bounds}`, `tune_steps` {steps}" if steps else f"`{bounds}`",
                f"{100 * (1 - result.clean_accuracy):.2f}",
                f"{100 * (1 - result.certified_accuracy):.2f} ({uncertified:.2f})",
                f"{result.mean_radius:.5f} ({radius:.4f})",
            )
        )
    headings = "Checkpoint", "Bounds", "Clean error, %", "Uncertified, % (published)"
    return table((*headings, "Mean radius (published)"), rows)
