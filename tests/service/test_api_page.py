"""/docs, in Chromium: every form, as it is offered."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.datasets import load_digits

from certmark_core.schemas.jobs import SPECS
from support import browser, gating
from support.properties import save_property

pytestmark = pytest.mark.slow


def form(page, method, path):
    found = page.locator(f".opblock-{method}", has=page.locator(f"[data-path='{path}']"))
    if "is-open" not in found.get_attribute("class"):
        found.locator(".opblock-summary-control").click()
    return found


def execute(page, within, method, path):
    route = re.compile(re.sub(r"{\w+}", "[^/?]+", path) + r"(\?.*)?$")

    def is_it(answer):
        is_lookup = "/summaries/" in answer.url and "/summaries/" not in path
        return (
            answer.request.method == method.upper() and route.search(answer.url) and not is_lookup
        )

    with page.expect_response(is_it) as sent:
        within.get_by_role("button", name="Execute").click()
    assert sent.value.ok, (method, path, sent.value.text())
    return sent.value


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("docs"), load_digits()
    np.savez(folder / "data.npz", x=digits.data[:200].astype("f") / 16, y=digits.target[:200])
    gating.save_untrained(folder / "model.onnx")
    return {
        "models": folder / "model.onnx",
        "datasets": folder / "data.npz",
        "properties": save_property(folder / "p.vnnlib", [(0, 1e-3)] * 64, 10, "(>= Y_0 1000)"),
    }


def test_execute_works_on_every_form_and_every_kind_of_job_has_an_example(
    chromium, embedded, files
):
    client, paths = embedded.client, embedded.http.get("/openapi.json").json()["paths"]
    left = {(method, path) for path in paths for method in paths[path]}
    with browser.visiting(chromium, f"{embedded.url}/") as page:

        def pressed(method, path, prepare=lambda _: None):
            prepare(found := form(page, method, path))
            left.discard((method, path))
            answer = execute(page, found, method, path)
            found.locator(".opblock-summary-control").click()
            return answer

        page.goto(f"{embedded.url}/docs")
        expect(page.locator(".info")).to_contain_text("The order of calls")
        page.get_by_role("button", name="Authorize").click()
        page.locator(".modal-ux input").fill(embedded.key)
        page.locator(".modal-ux").get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()

        ids = {}
        for name, file in files.items():
            answer = pressed(
                "post",
                f"/v1/{name}",
                lambda it, f=file: it.locator("[type=file]").set_input_files(f),
            )
            ids[name] = answer.json()["id"]
            read = embedded.http.get(f"/v1/{name}/{ids[name]}?wait=600").json()
            assert (read["status"], read["name"]) == ("ready", None), read["error"]

        examples = form(page, "post", "/v1/jobs").locator(".examples-select select")
        kinds = examples.locator("option").all_inner_texts()
        assert sorted(kinds) == sorted(SPECS)
        for kind in kinds:
            job = pressed("post", "/v1/jobs", lambda _, k=kind: examples.select_option(k)).json()
            assert job["kind"] == kind
            assert client.wait(job["id"]).status == "succeeded"

        for method, path in sorted(each for each in left if each[0] == "get"):
            pressed(method, path)
        pressed("post", "/v1/fingerprints")

        # What cannot be undone is offered with no id.
        ids |= {"jobs": job["id"], "certificates": next(client.certificates()).id}
        for method, path in sorted(left, reverse=True):

            def fill(found, path=path):
                expect(found.locator("[data-param-name=id] input")).to_have_value("")
                found.locator("[data-param-name=id] input").fill(ids[path.split("/")[2]])
                for force in found.locator("[data-param-name=force] select").all():
                    force.select_option("true")

            pressed(method, path, fill)


def test_a_jobs_result_has_the_schema_of_every_kind(embedded):
    spec = embedded.http.get("/openapi.json").json()
    answer = spec["paths"]["/v1/jobs/{id}"]["get"]["responses"]["200"]["content"]
    assert answer["application/json"]["schema"] == {"$ref": "#/components/schemas/Job"}
    results = spec["components"]["schemas"]["Job"]["properties"]["result"]["anyOf"]
    assert len([each for each in results if "$ref" in each]) == len(SPECS)
