"""The tutorial's own listings and commands, on the small network that it ends with."""

import re
from pathlib import Path

import pytest

from support import servers
from support.versions import holder

pytestmark = pytest.mark.slow

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def test_the_tutorial_leads_to_an_alias_and_to_proof_of_ownership(embedded, registry, tmp_path):
    # Step 1 starts the two servers, which are running already.
    steps = TUTORIAL[TUTORIAL.index("\n## 2.") :]
    for listing, name in re.findall(r"```(?:python|toml)\n(# (\S+)\n.*?)```", steps, re.DOTALL):
        (tmp_path / name).write_text(listing)
    quicker = " ".join(re.search(r"Add `([^`]+)` to `embed`", steps)[1].split())
    script = "".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL))
    script = script.replace("certmark embed", f"certmark embed {quicker}")

    said = servers.shell(script, tmp_path, url=embedded.url, api_key=embedded.key)

    assert holder(registry, "classifier") == "1"
    assert "the copy made for 'Acme'" in " ".join(said.split())
    assert "(old_weights)" in said
    assert not (tmp_path / "marked" / "model.pt2").exists()
    assert int(re.search(r"from (\d+) draws", said)[1]) < 1000
    assert "Watermark detected" in said.split("evidence.zip: genuine")[1]
