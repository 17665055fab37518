"""Every mark of certmark against every attack, on one model that carries all three."""

from certmark import Client, audit
from certmark.cli.audit import cells, headings
from experiments.presenting import table
from experiments.studies import Study, Uploaded


def run(client: Client, study: Study, start: Uploaded) -> str:
    """Triggers go in first and a fingerprint next. A thief who has the weights steals that copy.

    The wave is in the scores of the same copy as it is served, so only `extract` faces it.
    """
    data = start.data
    triggers = client.make_triggers(model=start.model).result.dataset
    marked = client.embed(model=start.model, triggers=triggers, epochs=study.epochs, **data).result
    copy = client.fingerprint(
        model=marked.model, recipient="thief", strength=0.1, triggers=triggers, **data
    ).result
    certificate = client.certify_watermark(
        model=copy.model, triggers=triggers, noise_std=marked.noise_std, samples=study.samples
    ).certificate
    found = audit(
        client,
        **data,
        model=copy.model,
        triggers=triggers,
        certificate=certificate,
        fingerprint=copy.fingerprint,
        epochs=max(1, study.attack_epochs),
        student_epochs=study.student_epochs,
    )
    stolen = table(headings(found), (cells(found, row) for row in found.rows))
    return f"With the weights:\n\n{stolen}\n\n{_served(client, study, start, copy.model)}"


def _served(client: Client, study: Study, start: Uploaded, model: str) -> str:
    made = client.mark_scores(model=model, probes=start.data["dataset"]).result
    rows = []
    for student in dict.fromkeys(("mlp", "cnn", study.options.architecture)):
        for labels_only in (False, True):
            fields = {
                "student": student,
                "labels_only": labels_only,
                "epochs": study.student_epochs,
            }
            taken = client.attack(model=made.model, attack="extract", **start.data, **fields).result
            found = client.verify_scores(model=taken.model, mark=made.mark).result
            rows.append(
                (
                    f"`{student}`",
                    "labels" if labels_only else "scores",
                    f"{taken.steps[-1].test_accuracy:.1%}",
                    f"{found.score:.2f}",
                    f"{found.best_rival:.2f}",
                    f"{found.p_value:.1g}",
                    found.decision,
                )
            )
    names = "Student", "Learns from", "Accuracy", "True key", "Best other key", "p", "Decision"
    before = client.inspect(model=model, dataset=start.data["test_dataset"]).result.accuracy
    after = taken.before.test_accuracy
    about = f"With the answers alone. The wave takes the accuracy from {before:.2%} to {after:.2%}."
    return f"{about}\n\n{table(names, rows)}"
