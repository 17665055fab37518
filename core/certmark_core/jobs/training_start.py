"""The model that a training job starts from, and the files that it ends with."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import mkdtemp

from certmark_core.claims.ownership.reading_price import natural_shape
from certmark_core.data.dataset import Dataset
from certmark_core.data.messages import quoted
from certmark_core.graph.feeding import require_fit_for
from certmark_core.graph.graph import Graph, load_graph, save_graph
from certmark_core.jobs.protocol import Inputs, Outcome, Product
from certmark_core.models.fresh import fresh_model, redrawn, with_new_head
from certmark_core.models.model import input_options, without_normalisation
from certmark_core.models.read_model import read_model
from certmark_core.models.write_model import OLD_WEIGHTS, write_model
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.training import TrainingSpec

_OTHER_CLASSES = {
    "dataset": " To train for other classes, set `new_head`.",
    "triggers": " For a new last layer, make the triggers with the training data as their "
    "`source`, and no `model`.",
}


class NewModel(Schema):
    """The keys of a model that the job itself made, by file name. Empty if it trains the upload.

    `graph` is its cache. A wholly new one also has `files`, which are read with `options`.
    """

    graph: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    options: ModelOptions | None = None
    has_same_classes: bool = False
    as_onnx: bool = False

    def starting_graph(self, inputs: Inputs) -> Graph:
        """The model before training, on the job's device."""
        if not self.graph:
            return inputs.model("model").graph.to(inputs.device)
        folder = _folder(inputs)
        for name, key in self.graph.items():
            (folder / name).symlink_to(inputs.fetch(key).resolve())
        return load_graph(folder).to(inputs.device)

    def outcome(self, result: Schema, trained: Graph, inputs: Inputs) -> Outcome:
        """The job's end, with `trained` written as the model that it started from was."""
        if self.options is not None and self.as_onnx:
            from certmark_core.models.onnx.exporting import export_onnx

            file = NamedFile("model.onnx", _folder(inputs) / "model.onnx")
            export_onnx(without_normalisation(trained), file.path)
            options = input_options(trained, self.options)
            return Outcome(result, products={"model": Product([file], options)})
        if self.options is None:
            files, options = inputs.model_source("model")
        else:
            files = [NamedFile(name, inputs.fetch(key)) for name, key in self.files.items()]
            options = self.options
        names = None
        if self.graph and not self.has_same_classes:
            numbered = [f"LABEL_{number}" for number in range(trained.classes)]
            names = inputs.dataset("dataset").info.class_names or numbered
        written = write_model(files, options, trained, _folder(inputs), names)
        return Outcome(result, products={"model": Product(*written)})


def begin_training(spec: TrainingSpec, inputs: Inputs) -> NewModel:
    """Make the starting model, and refuse data that does not fit it."""
    new = _new_model(spec, inputs)
    fit_warnings(spec, new.starting_graph(inputs), inputs)
    return new


def _new_model(spec: TrainingSpec, inputs: Inputs) -> NewModel:
    """Make and keep the new model or new last layer, if the job asks for one."""
    data = inputs.dataset("dataset").info
    seed = inputs.seed if spec.seed is None else spec.seed
    if spec.model is not None:
        if not spec.new_head:
            return NewModel()
        graph = with_new_head(inputs.model("model").graph, data.classes, seed)
        return NewModel(graph=_keep_graph(graph, inputs))
    return _built(spec.new_model_options, data.classes, seed, inputs)


def _built(options: ModelOptions, classes: int, seed: int, inputs: Inputs) -> NewModel:
    data = inputs.dataset("dataset").info
    if data.dtype == "text":
        cause = "The data is text, and no `architecture` takes text."
        raise InputError("shape_mismatch", cause, "Give a Hugging Face folder as the `model`.")
    shape = _channels_first(data.shape)
    files, options = fresh_model(options, shape, classes, seed, _folder(inputs))
    graph, kept = read_model(files, options).graph, {f.name: inputs.keep(f.path) for f in files}
    return NewModel(graph=_keep_graph(graph, inputs), files=kept, options=options)


def new_student(architecture: str | None, seed: int, inputs: Inputs) -> NewModel:
    """An untrained network for the inputs and classes of the job's model: by default, its own."""
    victim = inputs.model("model").graph
    if architecture is None:
        return NewModel(graph=_keep_graph(redrawn(victim, seed), inputs), has_same_classes=True)
    options = input_options(victim, inputs.model_source("model")[1])
    shape = natural_shape(inputs.dataset("dataset").info.shape)
    options = options.model_copy(update={"architecture": architecture, "input_shape": shape})
    # A file that holds its own network can be tested as a suspect with no option to pay for.
    return _built(options, victim.classes, seed, inputs).model_copy(update={"as_onnx": True})


def fit_warnings(spec: JobSpec, graph: Graph, inputs: Inputs) -> list[Notice]:
    """Refuse any of the job's data sets that does not fit `graph`, and list the other doubts."""
    found: list[Notice] = []
    references = spec.references()
    for field, (referent, _) in references.items():
        if referent == "dataset":
            found += _fit(spec, field, inputs.dataset(field), graph)
        elif referent == "model":
            info = inputs.model(field).info
            found += (*info.warnings, OLD_WEIGHTS) if info.format == "pt2" else info.warnings
    if {"dataset", "test_dataset"} <= references.keys():
        _require_same_numbering(inputs.dataset("dataset"), inputs.dataset("test_dataset"))
    return list(dict.fromkeys(found))


def _fit(spec: JobSpec, field: str, data: Dataset, graph: Graph) -> tuple[Notice, ...]:
    """A job has up to three data sets, so a refusal says which one it means."""
    try:
        return require_fit_for(graph, data)
    except InputError as error:
        remedy = str(error)
        if error.code == "label_out_of_range" and isinstance(spec, TrainingSpec):
            remedy += _OTHER_CLASSES.get(field, "")
        raise InputError(error.code, f"`{field}` does not fit the model.", remedy) from error


def _require_same_numbering(train: Dataset, test: Dataset) -> None:
    """Each numbers its own class names, so one that lacks a class shifts all those after it."""
    names = zip(train.info.class_names or (), test.info.class_names or (), strict=False)
    for number, (ours, theirs) in enumerate(names):
        if ours.casefold() != theirs.casefold():
            raise InputError(
                "classes_differ",
                f"Class {number} is {quoted(ours)} in `dataset`, and {quoted(theirs)} in "
                "`test_dataset`.",
                "Give both the same classes, under the same names.",
            )


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return natural_shape(shape) if len(shape) == 3 else shape


def _folder(inputs: Inputs) -> Path:
    return Path(mkdtemp(dir=inputs.folder))


def _keep_graph(graph: Graph, inputs: Inputs) -> dict[str, str]:
    folder = _folder(inputs)
    save_graph(graph, folder)
    return {path.name: inputs.keep(path) for path in folder.iterdir()}
