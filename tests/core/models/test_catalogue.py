import socket
from pathlib import Path

import httpx
import pytest
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import nn

from certmark_core.models.catalogue import architecture_named
from support.model_files import assert_computes, codes, mlp, read, refusal, unsettled

pytestmark = pytest.mark.slow


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if anything so much as looks up a host."""
    attempts = []

    def record(*arguments, **_):
        attempts.append(arguments)
        raise OSError("this test is offline")

    monkeypatch.setattr(socket, "getaddrinfo", record)
    monkeypatch.setattr(socket.socket, "connect", record)
    yield
    assert not attempts


@pytest.mark.parametrize(
    ("depth", "weights"),
    [(20, 269_722), (32, 464_154), (44, 658_586), (56, 853_018), (110, 1_727_962)],
)
def test_cifar_resnets_have_their_known_sizes(depth, weights):
    """97,216 n − 21,926 for n blocks a stage, which rounds to the 0.27M to 1.7M of He et al."""
    module = architecture_named(f"resnet{depth}").outline((3, 32, 32), 10)

    assert sum(weight.numel() for weight in module.parameters()) == weights


@pytest.mark.parametrize("shortcut", ["downsample", "shortcut"])
def test_resnet18_cifar_is_torchvisions_with_a_small_stem(files, shortcut):
    module = torchvision.models.resnet18(num_classes=100)
    module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    state = unsettled(module).state_dict()
    file = files.safetensors({name.replace("downsample", shortcut): t for name, t in state.items()})

    assert_computes(read(file, architecture="resnet18-cifar").graph, module)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("name", ["mobilenet_v3_small", "squeezenet1_1", "regnet_x_400mf"])
def test_torchvision_weights_with_other_classes(files, name):
    module = unsettled(torchvision.models.get_model(name, num_classes=16))
    file = files.checkpoint({"model": nn.DataParallel(module).state_dict()})

    model = read(file, architecture=f"torchvision:{name}", input_shape="3,64,64")

    assert_computes(model.graph, module.cpu())
    assert model.info.dimension == sum(weight.numel() for weight in module.parameters())
    assert "classes_changed" in codes(model.info.repairs)


@pytest.mark.usefixtures("offline")
def test_a_timm_transformer_for_small_grey_images(files):
    module = timm.create_model(
        "vit_tiny_patch16_224", num_classes=5, in_chans=1, img_size=32
    ).eval()
    file = files.safetensors(module.state_dict())

    assert "pos_embed" in refusal(
        file, "wrong_architecture", architecture="timm:vit_tiny_patch16_224"
    )
    model = read(file, architecture="timm:vit_tiny_patch16_224", input_shape="1,32,32")

    assert_computes(model.graph, module)


def test_the_published_timm_resnet18_gives_timms_logits(files):
    try:
        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError, httpx.TransportError) as error:
        pytest.skip(f"needs the Hugging Face hub: {type(error).__name__}")
    module = timm.create_model("resnet18.a1_in1k").eval()
    module.load_state_dict(load_file(path))
    file = files.raw(Path(path).read_bytes())

    model = read(file, architecture="timm:resnet18.a1_in1k")

    assert_computes(model.graph, module)
    assert (model.info.dimension, model.info.input_shape) == (11_689_512, (3, 224, 224))
    assert any("mean 0.485,0.456,0.406" in notice.message for notice in model.info.assumptions)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    "name",
    [
        "timm:hf-hub:timm/resnet18.a1_in1k",
        "timm:hf_hub:timm/resnet18.a1_in1k",
        "hf-hub:timm/resnet18.a1_in1k",
        "timm:local-dir:weights",
        "timm:resnet18.no_such_tag",
        "torchvision:fasterrcnn_resnet50_fpn",
        "torchvision:",
        "resnet21",
    ],
)
def test_no_name_reaches_a_hub_or_a_folder(files, name):
    refusal(files.checkpoint(mlp(4, 2).state_dict()), "unknown_architecture", architecture=name)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_misspelt_name_gets_the_nearest(files, library):
    file = files.checkpoint(mlp(4, 2).state_dict())

    text = refusal(file, "unknown_architecture", architecture=f"{library}:resnet_18")

    assert f"{library}:resnet18" in text


@pytest.mark.parametrize("name", ["torchvision:vit_l_16", "timm:vit_large_patch16_224"])
def test_a_large_architecture_is_compared_with_the_file_before_it_takes_memory(name):
    outline = architecture_named(name).outline((3, 224, 224), 1000)

    assert all(weight.is_meta for weight in outline.parameters())
    assert not nn.Linear(1, 1).weight.is_meta


def test_reading_leaves_the_global_generator_alone(files):
    file = files.checkpoint(architecture_named("resnet20").build((3, 8, 8), 2).state_dict())
    before = torch.get_rng_state()

    read(file, architecture="resnet20")

    assert torch.equal(torch.get_rng_state(), before)
