import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from support.model_files import assert_computes, mlp, read, refusal

RAW, AVERAGED = mlp(6, 5, 3, seed=1), mlp(6, 5, 3, seed=2)
FLAT = RAW.state_dict(prefix="model.") | AveragedModel(AVERAGED).state_dict(prefix="ema.")


@pytest.mark.parametrize(
    ("content", "raw", "averaged"),
    [
        ({"model": RAW.state_dict(), "model_ema": AVERAGED.state_dict()}, "model", "model_ema"),
        ({"net": RAW.state_dict(), "ema": {"shadow": AVERAGED.state_dict()}}, "net", "ema.shadow"),
        ({"state_dict": FLAT}, "state_dict.model", "state_dict.ema"),
        (FLAT, "model", "ema"),
        (RAW.state_dict() | {"ema": AVERAGED.state_dict()}, ".", "ema"),
    ],
)
def test_two_candidates_are_named_and_either_can_be_chosen(files, content, raw, averaged):
    file = files.checkpoint(content)

    text = refusal(file, "several_candidates", architecture="mlp")

    assert f"`{raw}`, `{averaged}`" in text
    assert "checkpoint_key" in text
    assert_computes(read(file, architecture="mlp", checkpoint_key=raw).graph, RAW)
    assert_computes(read(file, architecture="mlp", checkpoint_key=averaged).graph, AVERAGED)


def test_an_unknown_key_is_answered_with_the_known_ones(files):
    file = files.checkpoint({"net": RAW.state_dict()})

    assert "`net`" in refusal(file, "unknown_checkpoint_key", checkpoint_key="ema")


def test_a_prefix_picks_the_network_from_among_other_tensors(files):
    state = RAW.state_dict(prefix="net.") | {"loss.weight": torch.ones(3)}
    file = files.checkpoint({"state_dict": state})

    assert "loss.weight" in refusal(file, "wrong_architecture", architecture="mlp")
    model = read(file, architecture="mlp", checkpoint_key="state_dict.net")

    assert_computes(model.graph, RAW)
    assert any("loss.weight" in repair.message for repair in model.info.repairs)


def test_numbered_stages_of_one_network_are_not_candidates(files):
    module = mlp(4, 4, 4)
    state = module[0].state_dict(prefix="stage1.fc.") | module[2].state_dict(prefix="stage2.fc.")

    assert_computes(read(files.checkpoint(state), architecture="mlp").graph, module)


@pytest.mark.parametrize("content", [{"epoch": 3}, [torch.ones(2, 2)], torch.ones(2, 2), None])
def test_a_file_without_named_weights_is_refused(files, content):
    refusal(files.checkpoint(content), "no_weights", architecture="mlp")


def test_a_dictionary_that_holds_itself_is_read(files):
    content = {"model": RAW.state_dict()}
    content["again"] = content

    assert_computes(read(files.checkpoint(content), architecture="mlp").graph, RAW)


@pytest.mark.parametrize("name", ["%input", "a\0.weight", "\ud800.weight", "a" * 2000])
def test_names_that_cannot_be_stored_are_refused(files, name):
    text = refusal(files.checkpoint({name: torch.ones(2, 2)}), "bad_tensor_name")

    assert text.isprintable()
