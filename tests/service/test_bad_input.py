"""Each mistake gets its cause and its remedy, and the same worker goes on to the next."""

import os

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from certmark import JobFailedError, ModelOptions, ServiceError, UploadRejectedError
from certmark_core.schemas.watermark import CertifyWatermark

MLP = ModelOptions(architecture="mlp")


@pytest.fixture(autouse=True)
def _the_worker_lives_on(embedded):
    worker = embedded.embedded_worker()
    yield
    assert embedded.embedded_worker() == worker


def test_a_wrong_architecture_is_answered_with_the_right_one(server, tiny):
    with pytest.raises(UploadRejectedError, match="mlp"):
        server.client.upload_model(
            tiny / "model.safetensors", ModelOptions(architecture="resnet20")
        )


def test_a_truncated_file(server, tiny, tmp_path):
    (tmp_path / "cut").write_bytes((tiny / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UploadRejectedError, match=r"cut short|truncated|damaged"):
        server.client.upload_model(tmp_path / "cut", MLP)


def test_nan_weights(server, tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors") | {"fc2.bias": np.full(4, np.nan, np.float32)}
    save_file(tensors, tmp_path / "nan")
    with pytest.raises(UploadRejectedError, match=r"fc2\.bias.*NaN|NaN.*fc2\.bias"):
        server.client.upload_model(tmp_path / "nan", MLP)


def test_a_pickle_that_would_run_code(server, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"fc1.weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(UploadRejectedError, match="state_dict"):
        server.client.upload_model(tmp_path / "trap.pt", MLP)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("width", "label", "code"), [(5, 0, "shape_mismatch"), (4, 4, "label_out_of_range")]
)
def test_triggers_that_do_not_fit(server, tiny_ids, tmp_path, width, label, code):
    np.savez(tmp_path / "t.npz", x=np.zeros((2, width), np.float32), y=[0, label])
    triggers = server.client.upload_dataset(tmp_path / "t.npz").id
    with pytest.raises(JobFailedError) as failure:
        server.client.certify_watermark(model=tiny_ids["model"], triggers=triggers)
    assert failure.value.code == code


def test_a_job_on_a_rejected_upload_gives_the_uploads_reason(server, tiny_ids):
    model = server.http.post("/v1/models", files={"file": b"junk"}).json()["id"]
    try:
        job = server.client.submit(CertifyWatermark(**tiny_ids | {"model": model}))
        detail = server.client.wait(job.id).error.detail
    except ServiceError as refusal:  # The worker read it before the job came.
        detail = str(refusal)
    assert server.client.model(model).error.detail in detail
