"""The file that is certified is the one that MLflow would serve, or the folder is refused."""

import json
import shutil

import numpy as np
import pytest
import yaml

from certmark import InputError, ModelOptions
from certmark.local_files import hub_folder, model_files, with_served_columns

MANIFEST = """\
flavors:
  python_function: {loader_module: mlflow.pytorch, data: data}
  pytorch: {model_data: data, code: null}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "model.pt2").touch()
    (tmp_path / "MLmodel").write_text(MANIFEST)
    return tmp_path


def test_a_folder_stands_for_its_network(folder):
    assert [file.path for file in model_files(folder)] == [folder / "data" / "model.pt2"]


def test_a_manifest_cannot_turn_the_gate_away_from_a_hugging_face_folder(folder):
    (folder / "config.json").write_text("{}")
    with pytest.raises(InputError, match="also a Hugging Face folder"):
        model_files(folder)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float16", "float32", "float64"])
def test_a_signature_must_not_round_the_inputs(folder, dtype):
    inputs = json.dumps([{"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": [-1, 2]}}])
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump({"signature": {"inputs": inputs}}))
    if np.float32(0.3).astype(dtype) == np.float32(0.3):
        assert [file.name for file in model_files(folder)] == ["model.pt2"]
    else:
        with pytest.raises(InputError, match="round its inputs"):
            model_files(folder)


@pytest.mark.parametrize("kind", ["long", "boolean", "datetime", "binary", "any"])
def test_a_column_must_carry_real_numbers(folder, kind):
    inputs = json.dumps([{"type": "double", "name": "a"}, {"type": kind, "name": "b"}])
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump({"signature": {"inputs": inputs}}))
    with pytest.raises(InputError, match="round its inputs b,"):
        model_files(folder)


def test_a_pickle_beside_the_network_is_refused(folder):
    (folder / "data" / "model.pth").touch()
    with pytest.raises(InputError, match="is a pickle"):
        model_files(folder)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("code: null", "code: code", "code of its own"),
        ("mlflow.pytorch", "mine", "served by something other"),
        (", data: data", ", data: data, predict_fn: other", "served by something other"),
        (", data: data", ", data: data, model_code_path: m.py", "served by something other"),
        (", data: data", ", data: other", "served by something other"),
        ("model_data: data", "model_data: ../data", "lacks the data"),
        ("  pytorch:", "  sklearn:", "has \\['sklearn'\\]"),
        ("  pytorch:", "  onnx: {data: data}\n  pytorch:", "the one flavour"),
        ("flavors:", "flavors: [", "damaged"),
        (MANIFEST, "", "damaged"),
    ],
)
def test_a_manifest_that_could_serve_anything_else_is_refused(folder, old, new, said):
    (folder / "MLmodel").write_text(MANIFEST.replace(old, new))
    with pytest.raises(InputError, match=said):
        model_files(folder)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("providers: [CUDAExecutionProvider, CPUExecutionProvider]", None),
        ("onnx_session_options: {intra_op_num_threads: 2, extra_session_config: {}}", None),
        ("onnx_session_options: {extra_session_config: {session.any: x}}", "onnx_session_options"),
        ("onnx_session_options: [1]", "onnx_session_options"),
        ("providers: [[CUDAExecutionProvider, {use_tf32: 1}]]", "execution providers"),
        ("providers: TensorrtExecutionProvider", "execution providers"),
    ],
)
def test_only_settings_that_keep_onnx_runtimes_answers_are_taken(tmp_path, settings, said):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "MLmodel").write_text(f"flavors: {{onnx: {{data: model.onnx, {settings}}}}}")
    if said is None:
        assert [file.name for file in model_files(tmp_path)] == ["model.onnx"]
    else:
        with pytest.raises(InputError, match=said):
            model_files(tmp_path)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A text pipeline as MLflow itself saves it."""
    import mlflow
    import transformers

    from support.hub_folders import text_folder

    text_folder(source := tmp_path_factory.mktemp("source"))
    pipeline = transformers.pipeline("text-classification", str(source))
    mlflow.transformers.save_model(pipeline, source / "logged", pip_requirements=[])
    return source / "logged"


@pytest.mark.slow
def test_the_transformers_flavour_stands_for_the_model_with_its_tokenizer(logged):
    found = {file.name: file.path.parent.name for file in model_files(logged)}

    assert found == {
        **dict.fromkeys(("model.safetensors", "config.json"), "model"),
        **dict.fromkeys(("tokenizer.json", "tokenizer_config.json"), "tokenizer"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavour", "changes", "said"),
    [
        ("transformers", {"model_binary": None}, "would download"),
        ("transformers", {"source_model_revision": None}, "would download"),
        ("signature", {"params": '[{"name": "max_length", "default": 3}]'}, "`params`"),
        ("transformers", {"peft_adaptor": "peft"}, "`peft_adaptor`"),
        ("transformers", {"inference_task": "llm/v1/chat"}, "`inference_task`"),
        ("transformers", {"processor_type": ""}, "`processor_type`"),
        ("transformers", {"of_a_later_mlflow": 1}, "`of_a_later_mlflow`"),
        ("transformers", {"code": "code"}, "`code`"),
        ("python_function", {"config": {"function_to_apply": "none"}}, "`config`"),
        ("python_function", {"loader_module": "mine"}, "would not be served"),
        ("python_function", {"data": "extra"}, "would not be served"),
        ("python_function", {"predict_fn": "other"}, "would not be served"),
        ("transformers", {"task": "fill-mask"}, "would not be served"),
        ("transformers", {"torch_dtype": "torch.float16"}, "another class or type"),
        ("transformers", {"pipeline_model_type": "BertModel"}, "another class or type"),
        ("transformers", {"tokenizer_type": "GPT2Tokenizer"}, "load its tokenizer as another"),
    ],
)
def test_a_pipeline_that_mlflow_would_serve_otherwise_is_refused(
    flavour, changes, said, logged, tmp_path
):
    shutil.copytree(logged, tmp_path, dirs_exist_ok=True)
    manifest = yaml.safe_load((tmp_path / "MLmodel").read_text())
    (manifest if flavour == "signature" else manifest["flavors"])[flavour] |= changes
    (tmp_path / "MLmodel").write_text(yaml.safe_dump(manifest))

    with pytest.raises(InputError, match=said):
        model_files(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [("model.safetensors", "weights among the files"), ("processor_config.json", "another class")],
)
def test_a_components_files_cannot_stand_for_what_is_served(logged, tmp_path, name, said):
    shutil.copytree(logged, tmp_path, dirs_exist_ok=True)
    (tmp_path / "components" / "tokenizer" / name).touch()
    with pytest.raises(InputError, match=said):
        model_files(tmp_path)


@pytest.mark.slow
def test_a_hidden_file_among_a_components_files_is_a_stranger(logged, tmp_path):
    shutil.copytree(logged, tmp_path, dirs_exist_ok=True)
    assert hub_folder(tmp_path).strangers == []
    (tmp_path / "components" / "tokenizer" / ".tokenizer.model").touch()
    assert hub_folder(tmp_path).strangers == [".tokenizer.model"]


@pytest.mark.parametrize(
    ("names", "kind", "taken"),
    [
        (["b", "a"], "string", ("b", "a")),
        (["1", "0"], "double", ("1", "0")),
        ([0, 1], "double", None),
        (["pixels"], "array", None),
        ([f"column {at}" for at in range(1001)], "double", None),
    ],
)
def test_a_signatures_columns_name_the_features_where_they_can(folder, names, kind, taken):
    inputs = json.dumps([{"type": kind, "name": name} for name in names])
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump({"signature": {"inputs": inputs}}))
    assert with_served_columns(folder, ModelOptions()).feature_names == taken


@pytest.mark.parametrize(
    ("kind", "flag", "cause"), [("array", False, "among its signature"), ("double", True, "hints")]
)
def test_a_signature_whose_order_is_in_doubt_is_refused(folder, kind, flag, cause):
    inputs = json.dumps([{"type": "double", "name": "a"}, {"type": kind, "name": "b"}])
    more = {"signature": {"inputs": inputs}, "is_signature_from_type_hint": flag}
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump(more))
    with pytest.raises(InputError, match=cause):
        with_served_columns(folder, ModelOptions())


def test_columns_that_are_only_numbered_still_fix_the_order_of_those_numbers(folder):
    inputs = json.dumps([{"type": "double", "name": name} for name in "01"])
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump({"signature": {"inputs": inputs}}))

    assert with_served_columns(folder, own := ModelOptions(feature_names=("b", "a"))) == own
    with pytest.raises(InputError, match="says otherwise"):
        with_served_columns(folder, ModelOptions(feature_names=("1", "0")))


def test_numbers_for_names_must_not_rearrange_an_array(folder):
    inputs = json.dumps([{"type": "double", "name": name} for name in (0, 2, 1)])
    (folder / "MLmodel").write_text(MANIFEST + yaml.safe_dump({"signature": {"inputs": inputs}}))
    with pytest.raises(InputError, match="rearrange an array"):
        with_served_columns(folder, ModelOptions())
