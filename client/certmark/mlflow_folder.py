"""Which file of an MLflow model's folder holds the network that MLflow would load."""

from pathlib import Path
from typing import Any

import yaml

from certmark_core.schemas.errors import InputError

MANIFEST = "MLmodel"

_MAX_MANIFEST_BYTES = 1 << 20
_DATA_FIELDS = {"pytorch": "model_data", "onnx": "data"}
_HOW_TO_LOG = (
    'Log it with `mlflow.pytorch.log_model(…, input_example=…, serialization_format="pt2")` or '
    "`mlflow.onnx.log_model`, and with no `code_paths`."
)


def _refusal(cause: str) -> InputError:
    return InputError("unsupported_mlflow_model", f"The MLflow model {cause}.", _HOW_TO_LOG)


def _flavors(folder: Path) -> dict[str, dict[str, Any]]:
    manifest = folder / MANIFEST
    if not manifest.is_file():
        raise _refusal(f"has no {MANIFEST} file")
    if manifest.stat().st_size > _MAX_MANIFEST_BYTES:
        raise _refusal(f"has an {MANIFEST} file of over {_MAX_MANIFEST_BYTES:,} bytes")
    try:
        flavors = yaml.safe_load(manifest.read_bytes())["flavors"]
        return {name: dict(settings) for name, settings in flavors.items()}
    except (yaml.YAMLError, RecursionError, LookupError, AttributeError, TypeError, ValueError):
        raise _refusal(f"has a damaged {MANIFEST} file") from None


def network_file(folder: Path) -> Path:
    """The `.pt2` or ONNX file. A folder that could serve anything else in its place is refused."""
    flavors = _flavors(folder)
    served = flavors.pop("python_function", None)
    if len(flavors) != 1 or not flavors.keys() <= _DATA_FIELDS.keys():
        names = [str(name)[:40] for name in flavors][:8] or ["python_function"]
        raise _refusal(f"must have the one flavour `pytorch` or `onnx`, but has {names}")
    ((flavor, settings),) = flavors.items()
    data = settings.get(_DATA_FIELDS[flavor])
    if not isinstance(data, str) or data not in {path.name for path in folder.iterdir()}:
        raise _refusal(f"lacks the data that its {MANIFEST} file names")
    loader = {"loader_module": f"mlflow.{flavor}", "data": data}
    if served is not None and any(served.get(field) != loader[field] for field in loader):
        raise _refusal(f"would be served by something other than its `{flavor}` flavour")
    if settings.get("code") or (served or {}).get("code"):
        raise _refusal("brings code of its own, which could change its answers")
    file = folder / data if flavor == "onnx" else folder / data / "model.pt2"
    # Where there are both, MLflow loads the pickle.
    if (folder / data / "model.pth").exists():
        raise _refusal("is a pickle, which runs code when it is loaded")
    if not file.is_file():
        raise _refusal(f"has no {file.name}")
    return file
