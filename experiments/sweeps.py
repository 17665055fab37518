"""Ren et al.'s sweeps: how the certified radius moves with draws, epochs and learning rate."""

from certmark import Client, JobFailedError
from certmark_core.certificates.formatting import figure, percent
from experiments.presenting import table
from experiments.studies import Study, Uploaded

DRAWS = (50, 100, 500, 1000, 2000)
RATES = (0.001, 0.005, 0.01, 0.05, 0.1)


def run(client: Client, study: Study, start: Uploaded) -> str:
    """One setting changes at a time. Each model is certified at the noise it was trained under."""
    made = client.make_triggers(
        scheme="content", source=start.data["dataset"], model=start.model, count=study.triggers
    )
    triggers, usual_epochs = made.result.dataset, study.swept_epochs[-2]

    def embedded(**settings: float):
        asked = start.data | {"triggers": triggers, "recipe": "noise", "epochs": usual_epochs}
        return client.embed(model=start.model, **asked | settings).result

    def figures(marked, samples: int = study.samples) -> tuple[str, ...]:
        found = client.certify_watermark(
            model=marked.model, triggers=triggers, noise_std=marked.noise_std, samples=samples
        ).result
        radii = found.median_radius, found.ownership_radius
        return percent(marked.accuracy_after), *map(figure, radii)

    usual = embedded()
    rows = [("Draws", draws, *figures(usual, draws)) for draws in DRAWS]
    rows += [("Epochs", each, *figures(embedded(epochs=each))) for each in study.swept_epochs]
    for rate in RATES:
        try:
            rows.append(("Learning rate", rate, *figures(embedded(learning_rate=rate))))
        except JobFailedError as error:
            rows.append(("Learning rate", rate, error.code, "", ""))
    return table(
        ("Setting", "Value", "Test accuracy", "Median l2 radius", "Ownership radius"), rows
    )
