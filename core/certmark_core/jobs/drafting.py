"""What a statement says of how it was made: the software, and how its model was read."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from certmark_core.claims.ownership import reading_price
from certmark_core.data.messages import listing
from certmark_core.jobs.protocol import Inputs, Json
from certmark_core.models.formats import sort_files
from certmark_core.models.model import folders_normalisation, input_options
from certmark_core.models.weights.safetensors_file import load_safetensors
from certmark_core.schemas.base import Notice
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.folders import is_folder, settings_files
from certmark_core.schemas.statement import UploadRecord

_FOUND = {"architecture", "activation", "input_shape", "fixes_input_shape", "repairs"}


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("certmark", "torch", "numba", "numpy", "scipy")}


def read_as(inputs: Inputs) -> Json:
    """The model's options, with what its reading found in place of those that it overrides."""
    options, model = inputs.model_source("model")[1], inputs.model("model")
    found = options.model_dump(mode="json") | model.info.model_dump(mode="json", include=_FOUND)
    return found | folders_normalisation(model.info.repairs, input_options(model.graph, options))


def option_prices(inputs: Inputs) -> dict[str, float]:
    """log₁₀ of what each reading option multiplies a p-value by. Uploaded labels have no p."""
    if (commitment := inputs.commitment("triggers")) is None:
        return {}
    stored = inputs.dataset("triggers").x.shape[1:]
    return reading_price.prices(read_as(inputs), commitment.read_as, stored)


CHOSEN_NETWORK = Notice(
    code="network_not_fixed",
    message="A `.pt2` beside the suspect's weights could have been written to fit the labels, so "
    "no number of matches is enough. Test the suspect's own export, or use the `.pt2` that was "
    "by itself the `model` of `make_triggers`.",
)


def is_network_chosen(inputs: Inputs) -> bool:
    """Whether the model's weights are read through a `.pt2` that the commitment does not name."""
    commitment, repairs = inputs.commitment("triggers"), inputs.model("model").info.repairs
    if commitment is None or all(each.code != "weights_replaced" for each in repairs):
        return False
    program = file_sha256(sort_files(inputs.model_source("model")[0]).main.path)
    return commitment.model is None or all(f.sha256 != program for f in commitment.model.files)


def state_digest(inputs: Inputs) -> str | None:
    """Of the names and shapes in a lone `.pt2`'s state dict, or in weights that have no graph."""
    model, files = inputs.model("model"), inputs.model_source("model")[0]
    if model.info.format == "pt2" and len(files) == 1:
        from certmark_core.models.pt2.pt2_model import tied_names

        state = {**model.graph.weights, **model.graph.buffers}
        state |= {name: state[first] for name, first in tied_names(files[0], model.graph).items()}
    elif model.info.format == "pt2":
        state = dict(load_safetensors(sort_files(files).others[0]))
    elif model.info.format == "safetensors" and model.info.architecture:
        state = dict(load_safetensors(sort_files(files).main))
    else:
        return None
    shapes = sorted((name, list(tensor.shape)) for name, tensor in state.items())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()


def _settings(files: Mapping[str, Any]) -> dict[str, Any]:
    """What `files` holds for each of a folder's settings, by base name."""
    return {base: files[name] for base, name in settings_files(files).items()}


def unfixed_settings(files: Sequence[NamedFile], committed: UploadRecord | None) -> list[Notice]:
    """A folder's settings are a part of its network, which innocent weights do not vouch for."""
    if not is_folder(file.name for file in files):
        return []
    fixed = _settings({file.name: file.sha256 for file in committed.files} if committed else {})
    paths = _settings({file.name: file.path for file in files})
    read = {name: file_sha256(path) for name, path in paths.items()}
    if not (new := sorted({name for name, _ in read.items() ^ fixed.items()})):
        return []
    message = (
        f"The model's settings differ from those fixed before the secret, in {listing(new)}. "
        "Whoever knows it can choose such files so that innocent weights match. Its matches show "
        "ownership only if the model came with these files, so compare their SHA-256 as well."
    )
    return [Notice(code="settings_not_fixed", message=message)]
