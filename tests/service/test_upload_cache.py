"""A stored reading serves only the code that made it."""

import shutil
from pathlib import Path

import pytest
from sqlalchemy import select

import certmark_core
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Upload
from support import servers

pytestmark = pytest.mark.slow


def test_an_upload_is_read_again_once_its_reader_has_changed(tiny, tmp_path, monkeypatch):
    core = shutil.copytree(Path(certmark_core.__file__).parent, tmp_path / "new/certmark_core")
    monkeypatch.setenv("PYTHONPATH", str(core.parent), prepend=":")

    def stored_readings():
        line = "certify-inputs", tiny / "model.safetensors", "--architecture", "mlp"
        asked = tiny / "data.npz", "--epsilon", 0.01, "--limit", 2
        done = servers.command_in_new_process(*line, *asked, cwd=tmp_path, data=tmp_path / "data")
        assert done.returncode == 0, done.stderr
        database = Database(Settings(data=tmp_path / "data"))
        with database.read() as session:
            caches = {upload.kind: upload.cache for upload in session.scalars(select(Upload))}
        database.engine.dispose()
        return caches

    before = stored_readings()
    with (core / "models/read_model.py").open("a") as reader:
        reader.write("# Mended.\n")
    after = stored_readings()
    assert after["model"]["files"] != before["model"]["files"]
    assert after["dataset"] == before["dataset"]
