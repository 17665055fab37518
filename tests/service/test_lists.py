"""Each list in its full form, which is sent a row at a time, and in its short form."""

import pytest

from certmark import Client
from support import long_lists, servers
from support.requests import finished, job_body, upload, upload_tiny

COLLECTIONS = ("models", "datasets", "jobs", "certificates")


@pytest.fixture(scope="module")
def made(server, tiny):
    """Two of everything but fingerprints: one upload is rejected, and one certificate revoked."""
    ids = upload_tiny(server.client, tiny)
    upload(server, "models", tiny / "data.npz", name="näme")
    server.client.make_triggers(model=ids["model"])
    passed = [
        finished(server, job_body(ids, require={"accuracy": 1, "radius": 0.01})) for _ in "12"
    ]
    server.client.revoke(passed[0]["certificate"], "a test")
    return ids


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_a_list_holds_each_row_as_it_is_alone_and_a_summary_agrees(server, made, collection):
    answer = server.http.get(f"/v1/{collection}")
    items = answer.json()["items"]
    alone = [server.http.get(f"/v1/{collection}/{item['id']}").text for item in items]
    assert answer.text == '{"items":[' + ",".join(alone) + '],"next":null}'
    assert answer.headers["content-type"] == "application/json"

    first = server.http.get(f"/v1/summaries/{collection}?limit=1").json()
    rest = server.http.get(f"/v1/summaries/{collection}?cursor={first['next']}").json()
    for short, full in zip(first["items"] + rest["items"], items, strict=True):
        shared = short.keys() & full.keys()
        assert shared > {"id", "created_at"}
        assert [short[name] for name in shared] == [full[name] for name in shared]


def test_summaries_filter_and_name_what_their_rows_are_about(server, made):
    client = server.client
    (rejected,) = client.model_summaries(name="näme")
    assert (rejected.status, rejected.size) == ("rejected", client.model(rejected.id).files[0].size)
    assert [each.labels for each in client.dataset_summaries()] == ["committed", "uploaded"]
    assert [job.model for job in client.job_summaries(kind="make_triggers")] == [made["model"]]
    (standing,) = client.certificate_summaries(verdict="pass")
    about = standing.kind, standing.file, standing.norm, standing.labels
    assert about == ("certify_watermark", "model.safetensors", 2, "uploaded")
    with Client(server.url, server.new_key("pipeline")) as pipeline:
        assert [job.kind for job in pipeline.job_summaries()] == ["certify_watermark"] * 2


@pytest.mark.parametrize(
    ("collection", "last_words"),
    [
        ("models", ["rejected näme", "ready model.safetensors"]),
        ("datasets", ["ready triggers.npz", "ready data.npz"]),
        ("jobs", [*["succeeded certify_watermark"] * 2, "succeeded make_triggers"]),
        ("certificates", ["pass model.safetensors", "revoked model.safetensors"]),
    ],
)
def test_the_command_lists_them(server, made, collection, last_words):
    lines = server.command("list", collection).stdout.splitlines()
    assert [" ".join(line.split()[3:5]) for line in lines] == last_words
    if collection in ("jobs", "certificates"):
        assert "(model: model.safetensors, triggers: data.npz" in lines[0]


@pytest.mark.slow
def test_a_long_page_costs_the_api_little_memory(tmp_path):
    with servers.serving(data=tmp_path) as server:
        long_lists.fill(server, tmp_path)
        for collection in ("jobs", "certificates"):
            full, megabytes = long_lists.read(server, f"/v1/{collection}")
            short, _ = long_lists.read(server, f"/v1/summaries/{collection}")
            assert len(full.json()["items"]) == len(short.json()["items"]) == long_lists.ROWS
            assert len(short.content) < 40_000
            # Held whole, it took ten times its size. One row at a time takes less than its size.
            assert megabytes < 2 * len(full.content) / 1e6


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ("models?q=NÄME", 1),
        ("models?q=.SafeTensors+model", 1),
        ("models?q=%25", 0),
        ("models?status=rejected", 1),
        ("jobs?q=data.npz+watermark", 2),
        ("jobs?q=make_", 1),
        ("jobs?status=unfinished", 0),
        ("jobs?status=ended&since=2020-01-01", 3),
        ("jobs?until=2020-01-01T00:00:00Z", 0),
        ("certificates?q=data.npz&revoked=false", 1),
        ("certificates?q=triggers.npz", 0),
        ("certificates?kind=certify_inputs", 0),
    ],
)
def test_the_service_searches_and_filters(server, made, query, count):
    assert len(server.http.get(f"/v1/summaries/{query}").json()["items"]) == count


def test_a_row_is_found_by_the_end_of_its_id(server, made):
    found = server.http.get("/v1/summaries/jobs", params={"q": f"…{made['triggers'][-6:]}"}).json()
    assert [job["names"]["triggers"] for job in found["items"]] == ["data.npz"] * 2
