"""The file that is certified is the one that MLflow would serve, or the folder is refused."""

import pytest

from certmark import InputError
from certmark.local_files import model_files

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


def test_a_pickle_beside_the_network_is_refused(folder):
    (folder / "data" / "model.pth").touch()
    with pytest.raises(InputError, match="is a pickle"):
        model_files(folder)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("code: null", "code: code", "code of its own"),
        ("mlflow.pytorch", "mine", "served by something other"),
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
