"""A suspect's folder is held against the one that was there when the secret was drawn."""

from types import SimpleNamespace

import pytest

from certmark_core.jobs.drafting import unfixed_settings
from certmark_core.schemas.files import NamedFile, file_sha256

OURS = {"model.safetensors": "ours", "config.json": "a", "vocab.txt": "b", "old/config.json": "c"}


def written(folder, texts):
    folder.mkdir()
    files = [NamedFile(name, folder / str(at)) for at, name in enumerate(texts)]
    for file in files:
        file.path.write_text(texts[file.name])
    return files


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"config.json": "a", "vocab.txt": "b", "README.md": "new"}, None),
        ({"config.json": "c", "vocab.txt": "b"}, "config.json"),
        ({"config.json": "a", "vocab.txt": "a"}, "vocab.txt"),
        ({"config.json": "a"}, "vocab.txt"),
    ],
)
def test_only_the_settings_beside_the_committed_weights_are_fixed(settings, named, tmp_path):
    ours = [
        SimpleNamespace(name=file.name, sha256=file_sha256(file.path))
        for file in written(tmp_path / "ours", OURS)
    ]
    suspect = written(tmp_path / "theirs", {"model.safetensors": "theirs"} | settings)
    found = unfixed_settings(suspect, SimpleNamespace(files=ours))
    assert [f"in {named}." in each.message for each in found] == [True] * bool(named)
