"""The model that a training job starts from, and the files that it ends with."""

from pathlib import Path
from tempfile import mkdtemp

from certmark_core.data.layout import require_fit
from certmark_core.graph.cache import load_graph, save_graph
from certmark_core.graph.graph import Graph
from certmark_core.jobs.protocol import Inputs, Json, Product
from certmark_core.models.fresh import fresh_model
from certmark_core.models.head import with_new_head
from certmark_core.models.read import read_model
from certmark_core.models.write import write_model
from certmark_core.schemas.base import Notice
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.training import TrainingSpec


def prepare_start(spec: TrainingSpec, inputs: Inputs) -> Json:
    """Make the new model or last layer once, if there is one. The answer tells where it is kept."""
    data = inputs.dataset("dataset").info
    seed = inputs.seed if spec.seed is None else spec.seed
    if spec.model is not None:
        if not spec.new_head:
            return {}
        graph = with_new_head(inputs.model("model").graph, data.classes, seed)
        return {"graph": _keep_graph(graph, inputs)}
    shape = _channels_first(data.shape)
    files, options = fresh_model(spec.new_model_options, shape, data.classes, seed, _folder(inputs))
    return {
        "graph": _keep_graph(read_model(files, options).graph, inputs),
        "files": {file.name: inputs.keep(file.path) for file in files},
        "options": options.model_dump(mode="json"),
    }


def starting_graph(start: Json, inputs: Inputs) -> Graph:
    """The model before training, on the job's device."""
    if "graph" not in start:
        return inputs.model("model").graph.to(inputs.device)
    folder = _folder(inputs)
    for name, key in start["graph"].items():
        (folder / name).symlink_to(inputs.fetch(key).resolve())
    return load_graph(folder).to(inputs.device)


def trained_product(start: Json, graph: Graph, inputs: Inputs) -> Product:
    """`graph`, written as the model that it started from was."""
    if "files" in start:
        files = [NamedFile(name, inputs.fetch(key)) for name, key in start["files"].items()]
        source = files, ModelOptions.model_validate(start["options"])
        return Product(*write_model(*source, graph, _folder(inputs)))
    return Product(*write_model(*inputs.model_source("model"), graph, _folder(inputs)))


def fit_warnings(spec: JobSpec, graph: Graph, inputs: Inputs) -> list[Notice]:
    """Refuse any of the job's data sets that does not fit `graph`, and list the other doubts."""
    found: list[Notice] = []
    for field, (referent, _) in spec.references().items():
        if referent == "dataset":
            found += require_fit(inputs.dataset(field), graph.input_shape, graph.classes)
        elif referent == "model":
            found += inputs.model(field).info.warnings
    return list(dict.fromkeys(found))


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3):
        return (shape[2], *shape[:2])
    return shape


def _folder(inputs: Inputs) -> Path:
    return Path(mkdtemp(dir=inputs.folder))


def _keep_graph(graph: Graph, inputs: Inputs) -> dict[str, str]:
    folder = _folder(inputs)
    save_graph(graph, folder)
    return {path.name: inputs.keep(path) for path in folder.iterdir()}
