"""Files in which two loaders would find two different models."""

import io
import pickle
from zipfile import ZipFile

import onnx
import pytest
import torch
from onnx.external_data_helper import set_external_data
from safetensors.torch import load_file

from certmark import UploadRejectedError
from certmark.local_files import model_files
from certmark_core.graph.interpreter import logits
from certmark_core.schemas.files import NamedFile
from support.model_files import inputs, mlp, read, refusal
from support.onnx_text import save_onnx

BODY = "y = MatMul(x, w)"


def field(number, content):
    """A protobuf field of bytes, with a length of four bytes."""
    size = [len(content) >> 7 * at & 127 | (128 if at < 3 else 0) for at in range(4)]
    return bytes([number << 3 | 2, *size]) + content


def keeping(name, offset, path):
    """Point the model's first tensor at bytes of another file."""
    model = onnx.load(path)
    tensor = model.graph.initializer[0]
    set_external_data(tensor, name, offset, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def test_onnx_with_a_pt2_at_its_end_is_refused(upload, files):
    graph, _ = upload(BODY, w=(4, 3))
    hidden = mlp(4, 3)
    start = graph.path.read_bytes()
    both = files.raw(start + field(15, b""), "both.pt2")
    with ZipFile(files.pt2(hidden, (4,)).path) as source, ZipFile(both.path, "a") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    content = start + field(15, both.path.read_bytes()[len(start) + 5 :])
    both.path.write_bytes(content)
    assert onnx.load_from_string(content).graph.node
    loaded = torch.export.load(io.BytesIO(content)).state_dict
    torch.testing.assert_close(dict(loaded), dict(hidden.state_dict()))

    assert "a .pt2" in refusal(both, "ambiguous_format")


def test_safetensors_with_a_pt2_in_its_last_tensor_are_refused(files):
    archive = bytearray(files.pt2(mlp(4, 3), (4,)).path.read_bytes())
    state = mlp(4, 3).state_dict() | {"z": torch.frombuffer(archive, dtype=torch.uint8)}

    refusal(files.safetensors(state), "ambiguous_format", architecture="mlp")


@pytest.mark.parametrize("start", [b"", field(2, b"pytorch")])
def test_a_graph_and_its_external_data_cannot_swap_parts(upload, files, start):
    served, _ = upload("z = MatMul(x, w) y = Neg(z)", w=(4, 3))
    decoy, _ = upload(BODY, w=(4, 3))
    keeping("other", 0, decoy.path)
    other = NamedFile("other", files.raw(start + served.path.read_bytes()).path)

    assert "ONNX" in refusal([other, decoy], "ambiguous_format")


def test_external_data_may_not_be_an_old_checkpoint(upload, files):
    graph, _ = upload(BODY, w=(4, 3))
    keeping("other", 0, graph.path)
    other = NamedFile("other", files.checkpoint(mlp(4, 3).state_dict(), old=True).path)
    assert pickle.loads(other.path.read_bytes()) == torch.serialization.MAGIC_NUMBER

    assert "checkpoint" in refusal([graph, other], "ambiguous_format")


def test_external_data_may_be_safetensors(upload, files):
    graph, _ = upload(BODY, w=(4, 3))
    other = NamedFile("other", files.safetensors({"w": torch.randn(4, 3)}).path)
    keeping("other", other.path.stat().st_size - 48, graph.path)

    x = inputs((4,))
    expected = x @ load_file(other.path)["w"]
    torch.testing.assert_close(logits(read([graph, other]).graph, x), expected)


def test_external_data_may_not_name_a_prepacked_copy(upload, files):
    graph, _ = upload(BODY, w=(4, 3))
    other = NamedFile("other", files.safetensors({"w": torch.randn(4, 3)}).path)
    keeping("other", other.path.stat().st_size - 48, graph.path)
    model = onnx.load(graph.path, load_external_data=False)
    model.graph.initializer[0].external_data.add(key="prepacked_0", value="MatMul+1|0;48;0")
    graph.path.write_bytes(model.SerializeToString())

    assert "prepacked_0" in refusal([graph, other], "unsupported_operator")


@pytest.mark.parametrize("is_doubled", [True, False])
def test_a_file_beside_the_graph_cannot_stand_in_for_one_in_a_folder(upload, files, is_doubled):
    graph, _ = upload(BODY, w=(4, 3))
    other = NamedFile("w.bin", files.safetensors({"w": torch.randn(4, 3)}).path)
    keeping("sub/w.bin", other.path.stat().st_size - 48, graph.path)
    model = onnx.load(graph.path, load_external_data=False)
    if not is_doubled:
        model.graph.initializer.append(onnx.helper.make_tensor("idle", 1, [1], [0]))
    model.graph.initializer[-1].external_data.add(key="location", value="w.bin")
    graph.path.write_bytes(model.SerializeToString())
    (lone := graph.path.with_name("lone.onnx")).write_bytes(graph.path.read_bytes())
    lone.with_name("w.bin").write_bytes(other.path.read_bytes())

    assert "doubled or stray" in refusal([graph, other], "damaged_model")
    with pytest.raises(UploadRejectedError, match="one file for the two"):
        model_files(lone)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_doubled_field_and_a_constant_node_do_not_hide_a_location(tmp_path, runtime, is_listed):
    """A certificate that signs no locations has only this check."""

    def kept_at(location, name, *shape):
        tensor = onnx.TensorProto(name=name, data_type=1, dims=shape, data_location=1)
        tensor.external_data.add(key="location", value=location)
        return tensor

    path = save_onnx(tmp_path / "m.onnx", "y = Gemm(x, w, b)", 2, 2)
    model, w = onnx.load(path), kept_at("sub/w.bin", "w", 2, 2)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=w))
    model.graph.initializer.append(kept_at("PLACEHOLDER!", "b", 2))
    doubled = b"\x12\x0cPLACEHOLDER!", b"\x12\x05w.bin\x12\x05b.bin"
    path.write_bytes(model.SerializeToString().replace(*doubled))
    (tmp_path / "sub").mkdir()
    for name, tensor in {"w": torch.eye(2), "sub/w": -torch.eye(2), "b": torch.zeros(2)}.items():
        tensor.numpy().tofile(tmp_path / f"{name}.bin")
    assert runtime(path, torch.ones(1, 2)).tolist() == [[-1, -1]]

    with pytest.raises(UploadRejectedError, match=r"sub/w\.bin"):
        model_files([path, tmp_path / "w.bin", tmp_path / "b.bin"] if is_listed else path)


@pytest.mark.parametrize(("graph", "matrix"), [("g", "W"), ("m.onnx", "W.onnx"), ("g", "W.onnx")])
def test_among_several_files_the_graph_cannot_go_by_a_name_that_would_buy_a_seed(
    tmp_path, graph, matrix
):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 3] x) => (float[N, 3] y) '
        "{ y = Gemm(x, W, V) }"
    )
    model.graph.node[0].input[1] = matrix
    for name, values in ((matrix, torch.eye(3)), ("V", torch.ones(3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
    apart = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / graph, format="protobuf", **apart)

    refusal([NamedFile(path.name, path) for path in tmp_path.iterdir()], "ambiguous_format")
