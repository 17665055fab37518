"""A marked model that was quantised with ONNX Runtime's own tools is still detected."""

import gzip
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from certmark import JobFailedError, ModelOptions, check_certificate, check_claim
from support.onnx_text import save_onnx

pytestmark = pytest.mark.slow

_TEXT = """<ir_version: 10, opset_import: ["": 18]> g (float[N,64] x) => (float[N,10] y) {
    a = MatMul(x, w1) b = Add(a, b1) c = Relu(b) y = MatMul(c, w2) }"""


@pytest.fixture(scope="module")
def marked(embedded, tmp_path_factory):
    folder, client, rng = tmp_path_factory.mktemp("q"), embedded.client, np.random.default_rng(0)
    proto = onnx.parser.parse_model(_TEXT)
    for name, shape in {"w1": (64, 96), "b1": (96,), "w2": (96, 10)}.items():
        array = rng.normal(0, 0.1, shape).astype("f")
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(proto, folder / "plain.onnx")
    y = np.arange(300) % 10
    x = (rng.random((10, 64))[y] * 0.8 + rng.random((300, 64)) * 0.2).astype("f")
    np.savez(folder / "data.npz", x=x, y=y)
    plain, data = (
        client.upload_model(folder / "plain.onnx"),
        client.upload_dataset(folder / "data.npz"),
    )
    triggers = client.make_triggers(model=plain.id).result.dataset
    model = client.embed(
        model=plain.id,
        dataset=data.id,
        triggers=triggers,
        recipe="noise",
        noise_std=0.05,
        epochs=60,
    ).result.model
    path = client.download(client.model(model), folder / "marked.onnx")
    certificate = client.certify_watermark(
        model=model, triggers=triggers, noise_std=0.05, samples=100
    ).certificate
    with np.load(client.download(client.dataset(triggers), folder / "t.npz")) as arrays:
        return SimpleNamespace(**locals(), inputs=arrays["x"].reshape(-1, 64))


def converted(source, form, x):
    target = source.with_name(f"{source.stem}-{form}.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(source, target)
    elif form == "float16":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)
    else:
        batches = iter([{"x": x}])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(source, target, reader, quant_format=kind)
    return target


def checked(marked, job):
    client = marked.client
    path = client.download_output(job.id, "evidence.zip", marked.folder / f"{job.id}.zip")
    return check_claim(path, client.public_keys())[0]


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator", "float16"])
def test_the_signed_answers_are_the_runtimes(marked, form):
    client, path = marked.client, converted(marked.path, form, marked.x)
    job = client.verify_ownership(
        model=client.upload_model(path).id, triggers=marked.triggers, certificate=marked.certificate
    )
    evidence = checked(marked, job)
    session = onnxruntime.InferenceSession(path)
    x = marked.inputs / (255 if marked.inputs.dtype == np.uint8 else 1)
    rows = [session.run(None, {"x": row[None].astype("f")})[0][0] for row in x]
    best = [int(row.argmax()) if (row == row.max()).sum() == 1 else None for row in rows]
    assert (evidence.decision, list(evidence.answers)) == ("detected", best)
    assert evidence.log10_reading_price == 0
    is_quantised = form != "float16"
    assert ("one input at a time" in evidence.model.read_as.get("run_in", "")) == is_quantised
    assert (evidence.smoothed is None) == is_quantised


def test_an_innocent_one_is_not_detected_and_its_options_are_paid_for(marked):
    client, path = marked.client, converted(marked.folder / "plain.onnx", "dynamic", marked.x)
    suspect = client.upload_model(path, ModelOptions(mean=(0.123,)))
    evidence = checked(marked, client.verify_ownership(model=suspect.id, triggers=marked.triggers))
    assert evidence.decision == "not_detected"
    assert evidence.log10_reading_price > 4


def test_other_jobs_say_why_they_cannot_and_tensors_are_taken_as_before(marked):
    client, path = marked.client, converted(marked.path, "QDQ", marked.x)
    upload = client.upload_tensors(path)
    assert (upload.architecture, upload.warnings[0].code) == ("none", "quantised")
    with pytest.raises(JobFailedError, match="is quantised"):
        client.certify_watermark(model=upload.id, triggers=marked.triggers, noise_std=0.05)
    original = client.upload_tensors(marked.path).id
    copy = client.fingerprint(model=original, recipient="ada", strength=0.2).result.model
    leak = converted(
        client.download(client.model(copy), marked.folder / "ada.onnx"), "QDQ", marked.x
    )
    traced = client.trace(model=client.upload_tensors(leak).id, original=original).result
    assert (traced.decision, traced.matches[0].recipient) == ("detected", "ada")


def test_a_packed_file_is_the_model_in_it(marked):
    client, packed = marked.client, marked.folder / "marked.ONNX.gz"
    for level in (1, 9):
        packed.write_bytes(gzip.compress(marked.path.read_bytes(), level))
        assert client.upload_model(packed).sha256 == client.model(marked.model).sha256
    envelope = client.envelope(marked.certificate)
    assert check_certificate(envelope, client.public_keys(), packed).model_checked


def test_a_folder_is_priced_and_described_as_its_float_twin_is(marked, tmp_path):
    import transformers

    body = "f = Flatten(x) y = MatMul(f, w)"
    twin = save_onnx(tmp_path / "m.onnx", body, "1,8,8", w=np.eye(64, 10))
    found = []
    for file in (twin, converted(twin, "dynamic", None)):
        (folder := tmp_path / file.stem).mkdir()
        shutil.copy(file, folder / "model.onnx")
        (folder / "config.json").write_text('{"num_channels": 1}')
        size, scaling = {"shortest_edge": 8}, {"image_mean": [0.3], "image_std": [0.1]}
        transformers.ConvNextImageProcessor(size=size, **scaling).save_pretrained(folder)
        suspect = marked.client.upload_model(folder, ModelOptions(mean=(0,))).id
        job = marked.client.verify_ownership(model=suspect, triggers=marked.triggers)
        found.append(checked(marked, job))
    for evidence in found:
        repairs = {each["code"] for each in evidence.model.read_as["repairs"]}
        assert repairs >= {"resized_first", "normalisation_replaced", "folder_normalisation"}
    assert found[0].log10_reading_price == found[1].log10_reading_price > 0
