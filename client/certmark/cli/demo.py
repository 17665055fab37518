"""The life of a fingerprint and of a watermark, on scikit-learn's digits and a real server."""

import tempfile
import warnings
from pathlib import Path

import click

from certmark.cli import checks, saving, summaries
from certmark.cli.output import console, progress_bar, say, table
from certmark.client import Client, Done
from certmark.connecting import embedded
from certmark_core.certificates.formatting import figure
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.claims.watermark.wording import sentence
from certmark_core.schemas.fingerprint import FingerprintRequirement
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.watermark import Method, Requirement, WatermarkResult

_TEST_ROWS = 400
_METHODS: tuple[Method, ...] = (
    "mollifier",
    "randomized_smoothing",
    "certified_watermarks",
    "approximate",
)
_REQUIREMENT = Requirement(accuracy=0.9, radius=0.1, ownership_radius=0.1)
_FINGERPRINT_REQUIREMENT = FingerprintRequirement(relative_radius=0.1)


def _step(title: str) -> None:
    console.print()
    console.rule(title, align="left")


def _write_owners_files(folder: Path) -> None:
    """What an owner starts with: data, and an ordinary model that was trained elsewhere."""
    import numpy as np
    from safetensors.numpy import save_file
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.images[order] * 255 / 16).round().astype(np.uint8), digits.target[order]
    np.savez(folder / "test.npz", x=x[:_TEST_ROWS], y=y[:_TEST_ROWS])
    np.savez(folder / "train.npz", x=x[_TEST_ROWS:], y=y[_TEST_ROWS:])
    network = MLPClassifier((256,), max_iter=40, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # It need not converge fully.
        network.fit(x[_TEST_ROWS:].reshape(-1, 64) / 255, y[_TEST_ROWS:])
    tensors = {}
    for at, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        tensors[f"fc{at}.weight"] = np.ascontiguousarray(weight.T, np.float32)
        tensors[f"fc{at}.bias"] = bias.astype(np.float32)
    save_file(tensors, folder / "digits.safetensors")


def _certify_four_ways(client: Client, model: str, triggers: str) -> Done[WatermarkResult]:
    """Returns the mollifier's job, whose noise level the other methods reuse."""
    jobs: list[Done[WatermarkResult]] = []
    with progress_bar(client):
        for method in _METHODS:
            job = client.certify_watermark(
                model=model,
                triggers=triggers,
                method=method,
                noise_std=jobs[0].result.noise_std if jobs else "auto",
                samples=1000,
                require=_REQUIREMENT,
            )
            jobs.append(job)
    table(
        ("method", "guarantee", "median radius", "ownership", "verdict"),
        (
            (
                r.method,
                r.guarantee,
                figure(r.median_radius),
                figure(r.ownership_radius),
                r.verdict or "-",
            )
            for r in (job.result for job in jobs)
        ),
    )
    say(sentence(jobs[0].result), "bold")
    return jobs[0]


def _keep(client: Client, certificate: str, out: str) -> None:
    """The demo's signing key is thrown away, so its public half goes with the certificate."""
    key = saving.Saveable(
        "key.pem", lambda path: path.write_bytes(client.public_keys()), is_companion=True
    )
    for path in saving.save([*saving.of_certificate(client, certificate), key], out, certificate):
        say(f"Saved {path}")


def _fingerprints(client: Client, folder: Path, original: str, data: dict[str, str]) -> bool:
    _step("2. Give each customer a copy with its own fingerprint")
    with progress_bar(client):
        copies = [
            client.fingerprint(model=original, recipient=name, strength=0.3, **data).result
            for name in ("Customer A", "Customer B")
        ]
    summaries.fingerprint(copies[-1])
    leaked = {"model": copies[-1].model, "fingerprint": copies[-1].fingerprint}

    _step("3. Certify the second copy")
    certified = client.certify_fingerprint(**leaked, require=_FINGERPRINT_REQUIREMENT).result
    summaries.certified(CERTIFICATES["certify_fingerprint"], certified)

    _step("4. It leaks: a thief fine-tunes it, and then shuffles its neurons")
    with progress_bar(client):
        tuned = client.attack(**leaked, **data, epochs=2, learning_rate=1e-3).result
        hidden = client.attack(**leaked | {"model": tuned.model}, attack="disguise").result
    summaries.attack(tuned)

    _step("5. Trace the leak, and check the evidence offline")
    trace = client.trace(model=hidden.model, original=original)
    evidence = client.download_output(trace.id, "evidence.zip", folder / "evidence.zip")
    is_proved = checks.report_trace(evidence, client.public_keys(), ())
    named = [match.fingerprint for match in trace.result.matches if match.decision == "detected"]
    return is_proved and named == [leaked["fingerprint"]] and certified.verdict == "pass"


def _story(client: Client, folder: Path, out: str | None) -> bool:
    """Whether every step came out as it should."""
    _step("1. Upload an ordinary model of handwritten digits")
    with progress_bar(client):
        _write_owners_files(folder)
        options = ModelOptions(architecture="mlp", input_shape=(1, 8, 8))
        unmarked = client.upload_model(folder / "digits.safetensors", options)
        train, test = (client.upload_dataset(folder / f"{n}.npz").id for n in ("train", "test"))
    say(f"The server at {client.url} read a network of {unmarked.dimension:,} weights.")
    is_traced = _fingerprints(client, folder, unmarked.id, {"dataset": train, "test_dataset": test})
    return _triggers(client, folder, unmarked.id, train, test, out) and is_traced


def _triggers(
    client: Client, folder: Path, unmarked: str, train: str, test: str, out: str | None
) -> bool:
    _step("6. Triggers show in a model's labels alone: embed some, under weight noise")
    made = client.make_triggers(source=train).result
    summaries.triggers(made)
    triggers = str(made.dataset)
    with progress_bar(client):
        embedding = client.embed(
            model=unmarked, dataset=train, test_dataset=test, triggers=triggers, recipe="noise"
        ).result
    summaries.embedding(embedding)
    marked = str(embedding.model)

    _step("7. Certify the watermark four ways")
    certified = _certify_four_ways(client, marked, triggers)

    _step("8. The unmarked model fails the same requirement")
    failed = client.certify_watermark(
        model=unmarked,
        triggers=triggers,
        noise_std=certified.result.noise_std,
        require=_REQUIREMENT,
    ).result
    say(f"{sentence(failed)} Verdict: {failed.verdict}.")

    _step("9. A thief fine-tunes a copy")
    with progress_bar(client):
        attack = client.attack(
            model=marked,
            triggers=triggers,
            dataset=train,
            test_dataset=test,
            certificate=certified.certificate,
            epochs=3,
        ).result
    summaries.attack(attack)

    _step("10. Check the certificate offline, with the public key alone")
    keys, file = client.public_keys(), folder / "marked.safetensors"
    client.download(client.model(marked), file)
    envelope = client.envelope(str(certified.certificate))
    passed = checks.report_certificate("certificate.json", envelope, keys, (file,))
    if out is not None:
        _keep(client, str(certified.certificate), out)

    _step("11. Test the copy, and check the evidence offline")
    claim = client.verify_ownership(
        model=attack.model, triggers=triggers, certificate=certified.certificate
    )
    evidence = client.download_output(claim.id, "evidence.zip", folder / "evidence.zip")
    return checks.report_claim(evidence, keys) and passed and failed.verdict == "fail"


@click.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    help="Keep the triggers' certificate, its report and the public key in this folder.",
)
def demo(out: str | None) -> int:
    """Mark, certify, attack and trace a small model, on a temporary server."""
    with tempfile.TemporaryDirectory() as folder, embedded(Path(folder, "service")) as client:
        return int(not _story(client, Path(folder), out and f"{out}/"))
