"""Ren et al.'s table of empirical defences, with certmark's own marks and with extraction added."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from certmark import Client
from certmark_core.data.read_dataset import read_dataset
from certmark_core.graph.graph import Graph
from certmark_core.models.model import without_normalisation
from certmark_core.models.onnx.exporting import export_onnx
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import write_model
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from experiments import studies
from experiments.presenting import table
from experiments.rivals import deepmarks, lottery_ticket, ptynet, sac
from experiments.rivals.bench import Bench
from experiments.studies import Study, Uploaded

ATTACKS = ("finetune", "distill_hard", "distill_soft", "extract")
RIVALS = {"PTYNet": ptynet, "SAC": sac, "DeepMarks": deepmarks, "NO-stealing-LTH": lottery_ticket}
# The paper's name for each way of training triggers in, and the settings of `embed` that match it.
RECIPES = {
    "Watermark Embedding": {"recipe": "plain"},
    "RPV": {"recipe": "adversarial"},
    "Certified Watermarks": {"recipe": "noise"},
    "Mollifier Smoothing": {"recipe": "noise", "noise": "mollifier"},
}

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_INDEPENDENT = 2

# A defence's name, its marked model's id, and what it says of another model's id.
Defence = tuple[str, str, Callable[[str], str]]


def _share(share: float) -> str:
    return f"{share:.0%}"


def _ours(client: Client, study: Study, start: Uploaded) -> Iterator[Defence]:
    source, model = start.data["dataset"], start.model
    triggers = client.make_triggers(scheme="content", source=source, model=model).result.dataset

    def by_triggers(suspect: str) -> str:
        found = client.verify_ownership(model=suspect, triggers=triggers).result
        return _share(found.matches / found.count)

    for name, recipe in RECIPES.items():
        asked = start.data | recipe | {"triggers": triggers, "epochs": study.epochs}
        yield name, client.embed(model=model, **asked).result.model, by_triggers

    def by_scores(suspect: str) -> str:
        return f"p {client.verify_scores(model=suspect, mark=made.mark).result.p_value:.1g}"

    made = client.mark_scores(model=model, probes=source).result
    yield "CosWM", made.model, by_scores

    def by_fingerprint(suspect: str) -> str:
        found = client.trace(model=suspect, original=model).result.matches
        return f"score {next(m.score for m in found if m.fingerprint == copy.fingerprint):.0f}"

    copy = client.fingerprint(model=model, recipient="thief").result
    yield "Fingerprint", copy.model, by_fingerprint


def _downloaded(client: Client, model: str, folder: Path) -> tuple[list[NamedFile], Graph]:
    view = client.model(model)
    files = [NamedFile(view.files[0].name, client.download(view, folder / view.id))]
    return files, read_model(files, view.options).graph.to(_DEVICE)


def _rivals(client: Client, study: Study, start: Uploaded, folder: Path) -> Iterator[Defence]:
    def graph_of(model: str) -> Graph:
        return _downloaded(client, model, folder)[1]

    files, graph = _downloaded(client, start.model, folder)
    options = client.model(start.model).options
    data = (
        read_dataset([NamedFile(p.name, p)], DatasetOptions()) for p in (study.train, study.test)
    )
    others = (
        studies.train(client, study, start.data, study.student_epochs) for _ in range(_INDEPENDENT)
    )
    bench = Bench(graph, *data, list(map(graph_of, others)), study.rival_steps, _DEVICE)
    for name, rival in RIVALS.items():
        marked, test = rival.mark(bench)
        (place := folder / name).mkdir()
        if marked.nodes == graph.nodes:
            [file], read_as = write_model(files, options, marked, place)
            path = file.path.rename(place / file.name)
        else:
            export_onnx(without_normalisation(marked), path := place / "marked.onnx")
            read_as = options.model_copy(update={"architecture": None, "activation": None})
        uploaded = client.upload_model(path, read_as).id
        yield name, uploaded, lambda suspect, test=test: _share(test(graph_of(suspect)))


def run(client: Client, study: Study, start: Uploaded) -> str:
    """Each cell is what the defence's own test says, and in brackets the thief's accuracy."""
    rows, student = [], {"student": study.options.architecture, "epochs": study.student_epochs}
    with tempfile.TemporaryDirectory() as folder:
        for defences in (_rivals(client, study, start, Path(folder)), _ours(client, study, start)):
            for name, model, test in defences:
                cells = []
                for attack in ATTACKS:
                    fields = student if attack == "extract" else {"epochs": study.attack_epochs}
                    found = client.attack(model=model, attack=attack, **start.data, **fields).result
                    cells.append(f"{test(found.model)} ({found.steps[-1].test_accuracy:.1%})")
                own = f"{test(model)} ({found.before.test_accuracy:.1%})"
                rows.append((name, own, *cells))
    return table(("Defence", "No attack", *(f"`{attack}`" for attack in ATTACKS)), rows)
