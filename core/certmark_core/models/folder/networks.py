"""Build a folder's network with the installed `transformers` or timm.

A library gets checked settings and tensors that we loaded. It gets no name and no path, so it has
nothing to download or to open.
"""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from certmark_core.data.limits import CLASSES
from certmark_core.data.messages import listed, listing, printable, quoted
from certmark_core.graph.refusals import MAX_FOLDED_ELEMENTS
from certmark_core.models.folder.files import OR_ONNX, Folder, Json, require_modest
from certmark_core.models.weights.layer_matching import is_counter
from certmark_core.models.weights.safetensors_file import identity
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import CONFIG

# The types are listed, since some others load kernels or backbones from the hub as they are built.
_TEXT = "albert bert camembert deberta-v2 distilbert electra mobilebert mpnet roberta xlm-roberta"
TEXT_TYPES = tuple(_TEXT.split())
_IMAGE = (
    "bit convnext convnextv2 deit dinov2 efficientnet mobilenet_v1 mobilenet_v2 "
    "poolformer regnet resnet swin vit"
)
IMAGE_TYPES = tuple(_IMAGE.split())

_MOST_SIZE, _MOST_LAYERS = 2**21, 1000
TIMM_WRAPPER, _WRAPPED = "timm_wrapper", "timm_model."
_TIMM_ARGUMENTS = (
    "act_layer bn_momentum class_token depth depths dims drop_path_rate drop_rate embed_dim "
    "global_pool img_size in_chans init_values mlp_ratio num_classes num_heads patch_size qkv_bias "
    "reg_tokens"
)


@dataclass(frozen=True)
class Network:
    """`module` takes pixels, or ids and a mask, and gives logits.

    `names` takes each tensor of its state to its name in the files.
    """

    module: nn.Module
    names: dict[str, str]

    @property
    def own(self) -> nn.Module:
        """As its library gives it."""
        return self.module.model if isinstance(self.module, _Logits) else self.module


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        given = {"pixel_values": x} if mask is None else {"input_ids": x, "attention_mask": mask}
        return self.model(**given, return_dict=True).logits


def is_timm(config: Json) -> bool:
    return "architecture" in config and ("pretrained_cfg" in config or "input_size" in config)


def timm_published(config: Json) -> Json:
    """Early folders hold these settings at the top."""
    return dict(config.get("pretrained_cfg", config))


def _class_name(config: Json) -> str:
    """What it was saved from. An early folder does not say, and is taken for a classifier."""
    if isinstance(classes := config.get("architectures"), list) and classes:
        return str(classes[0])
    return _ending(config.get("model_type"))


def _ending(kind: object) -> str:
    return "ForSequenceClassification" if kind in TEXT_TYPES else "ForImageClassification"


def is_regression(config: Json) -> bool:
    return config.get("problem_type") == "regression"


def require_classifier(config: Json) -> None:
    """Refuse any other model quickly, before a library is imported or a weight is read."""
    kind, saved = config.get("model_type"), _class_name(config)
    if is_timm(config) and not is_regression(config) and saved != "TimmWrapperModel":
        return
    if is_regression(config) or not re.search("For(Sequence|Image)Classification", saved):
        what = "set up for regression" if is_regression(config) else quoted(saved)
        raise InputError(
            "not_a_classifier",
            f"The folder's model is {what}, and does not classify a text or an image.",
            "It can be fingerprinted with no data. Any other job needs a folder that was saved "
            "from `AutoModelForSequenceClassification` or `AutoModelForImageClassification`. "
            "A property can be certified of its ONNX file alone.",
        )
    if kind not in (*TEXT_TYPES, *IMAGE_TYPES) or not saved.endswith(_ending(kind)):
        raise InputError(
            "unsupported_folder",
            f"{quoted(saved)}, of the type {quoted(str(kind))}, is not built from a folder. The "
            "plain classifiers of these types are: "
            f"{', '.join((*TEXT_TYPES, *IMAGE_TYPES))}.",
            OR_ONNX,
        )


def build(folder: Folder, tensors: Mapping[str, Tensor], *, as_deployed: bool = False) -> Network:
    """With `tensors` for its weights. It has float32 and plain attention unless `as_deployed`."""
    config = folder.document(CONFIG)
    require_classifier(config)
    require_modest(config, _MOST_SIZE, CONFIG, keys="(?!.*(seed|step))")
    require_modest(config, _MOST_LAYERS, CONFIG, keys=".*(layers|depths?|group_num|repeats)$")
    try:
        if is_timm(config):
            return _from_timm(config, tensors)
        return _from_transformers(folder.settings(CONFIG), tensors, as_deployed)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The libraries refuse settings with errors of any type.
        reason = printable(str(error).strip().partition("\n")[0])
        raise _misfit(f"The network in {CONFIG} cannot be built ({reason}).") from error


def _misfit(cause: str) -> InputError:
    remedy = f"Check that {CONFIG} and the weights were saved together, by `save_pretrained`."
    return InputError("wrong_architecture", cause, remedy)


def _from_transformers(settings: Json, tensors: Mapping[str, Tensor], as_deployed: bool) -> Network:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    CLASSES.require(settings.get("num_labels") or 0, f"`num_labels` in {CONFIG}")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    name = _class_name(settings)
    if name.startswith("For"):
        name = type(config).__name__.removesuffix("Config") + name
    kind = getattr(transformers, name)
    if kind.config_class is not type(config):
        raise _misfit(f"The `architectures` and `model_type` of {CONFIG} are of different models.")
    _require_no_larger(lambda: kind(deepcopy(config)), tensors)  # Building changes a config.
    ours = {} if as_deployed else {"dtype": torch.float32, "attn_implementation": "eager"}
    model, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        local_files_only=True,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **ours,
    )
    if misshapen := [name for name, *_ in found["mismatched_keys"]]:
        raise _misfit(f"These tensors have other shapes in {CONFIG}: {listing(sorted(misshapen))}.")
    if missing := [name for name in found["missing_keys"] if not is_counter(name)]:
        raise _misfit(f"These tensors would be left at random: {listing(sorted(missing))}.")
    # It renames tensors as it loads them, and keeps their memory.
    by_memory = {identity(tensor): name for name, tensor in tensors.items()}
    module = _Logits(model).eval()
    state = {name: by_memory.get(identity(each)) for name, each in module.state_dict().items()}
    remade = [name for name, theirs in state.items() if not (theirs or is_counter(name))]
    if remade and not as_deployed:
        raise InputError(
            "wrong_architecture",
            f"transformers remakes these tensors as it loads them: {listing(remade)}.",
            "Export the model to ONNX or to a `.pt2`, which holds them as they run.",
        )
    return Network(module, {ours: theirs for ours, theirs in state.items() if theirs})


def timm_input_shape(config: Json) -> tuple[int, ...]:
    arguments = config.get("model_args") or {}
    channels, *sides = timm_published(config).get("input_size") or (3, 224, 224)
    size = arguments.get("img_size") or sides
    return arguments.get("in_chans") or channels, *([size] * 2 if isinstance(size, int) else size)


def _from_timm(config: Json, tensors: Mapping[str, Tensor]) -> Network:
    import timm

    name, published = config["architecture"], timm_published(config)
    arguments = dict(config.get("model_args") or {})
    if not (re.fullmatch("[a-z0-9_]+", name) and timm.is_model(name)):
        raise _misfit(f"The installed timm has no architecture {quoted(name)}.")
    # timm's loader says `pretrained`. We cannot, since some architectures then download a part.
    if re.search(r"\bif .*\bpretrained\b", inspect.getsource(timm.models.model_entrypoint(name))):
        cause = f"timm builds {quoted(name)} in another way when it loads trained weights."
        raise InputError("unsupported_folder", cause, OR_ONNX)
    if odd := sorted(arguments.keys() - set(_TIMM_ARGUMENTS.split())):
        cause = f"The `model_args` of {CONFIG} set {listed(odd)}, which is not passed on to timm."
        raise InputError("unsupported_folder", cause, OR_ONNX)
    shape = timm_input_shape(config)
    classes = config.get("num_classes", published.get("num_classes"))
    if not classes:
        cause = "The folder's model has no last layer, so it gives features and not classes."
        raise InputError("not_a_classifier", cause, "Give it one, train it, and save it again.")
    if arguments.get("num_classes", classes) != classes or published.get("label_offset"):
        raise _misfit(f"By the classes in {CONFIG}, timm would cut or replace the last layer.")
    # Of all that its loader passes on, only these bear on how the network is built.
    is_fixed = bool(published.get("fixed_input_size"))
    built_as = {"num_classes": classes, "input_size": shape, "fixed_input_size": is_fixed}

    def make() -> nn.Module:
        module: nn.Module = timm.create_model(
            name, pretrained=False, pretrained_cfg=built_as, **arguments
        )
        return module

    _require_no_larger(make, tensors)
    module = make().eval()
    # `transformers` saves a timm model inside one of its own.
    inside = _WRAPPED if all(name.startswith(_WRAPPED) for name in tensors) else ""
    names = {name.removeprefix(inside): name for name in tensors}
    ours, counters = set(module.state_dict()), set(filter(is_counter, module.state_dict()))
    if odd := sorted((ours ^ names.keys()) - counters):
        raise _misfit(f"These tensors are missing or left over: {listing(odd)}.")
    module.load_state_dict({name: tensors[theirs] for name, theirs in names.items()})
    return Network(module, names)


def _require_no_larger(make: Callable[[], nn.Module], tensors: Mapping[str, Tensor]) -> None:
    """A few bytes of settings can ask for any amount of memory, so build an outline first."""
    with no_larger_than(tensors), torch.device("meta"):
        make()


@contextmanager
def no_larger_than(tensors: Mapping[str, Tensor], times: int = 1) -> Iterator[None]:
    """Refuse a network that is built meanwhile, once it far outgrows so many `times` these."""
    thread, hooks = threading.get_ident(), nn.modules.module
    # A library may register a tensor again, or compute a table that the files leave out.
    count = times * (4 * len(tensors) + 100)
    elements = times * (2 * sum(each.numel() for each in tensors.values()) + MAX_FOLDED_ELEMENTS)

    def spend(_module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        nonlocal count, elements
        if tensor is not None and threading.get_ident() == thread:
            count, elements = count - 1, elements - tensor.numel()
            if min(count, elements) < 0:
                raise _misfit(f"The network in {CONFIG} is far larger than the folder's weights.")

    with (
        hooks.register_module_parameter_registration_hook(spend),
        hooks.register_module_buffer_registration_hook(spend),
    ):
        yield
