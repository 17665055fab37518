"""Requests that many tests of the service make."""

from certmark import ModelOptions


def upload_tiny(client, tiny):
    model = client.upload_model(tiny / "model.safetensors", ModelOptions(architecture="mlp"))
    return {"model": model.id, "triggers": client.upload_dataset(tiny / "data.npz").id}


def job_body(ids, **fields):
    return {"kind": "certify_watermark", "noise_std": 0.05, "samples": 100, **ids, **fields}


def finished(server, body):
    job = server.http.post("/v1/jobs", json=body)
    assert job.status_code == 202, job.text
    return server.http.get(job.headers["location"], params={"wait": 200}).json()


def upload(server, collection, path, **fields):
    return server.http.post(f"/v1/{collection}", files={"file": path.read_bytes()}, data=fields)


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]
