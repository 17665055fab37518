import stat

import click
import pytest

from certmark.cli.saving import Saveable, save


def items(*names):
    return [Saveable(name, lambda path, name=name: path.write_text(name)) for name in names]


@pytest.mark.parametrize("out", ["queries.zip", "inputs.zip"])
def test_the_secret_never_takes_a_name_that_is_meant_for_sharing(tmp_path, out):
    with pytest.raises(click.UsageError, match="certmark download job_1"):
        save(items("triggers.npz", "inputs.zip"), str(tmp_path / out), "job_1")
    assert not list(tmp_path.iterdir())


def test_a_closing_slash_means_a_folder_and_the_secret_is_private(tmp_path):
    secret, _ = save(items("triggers.npz", "inputs.zip"), f"{tmp_path}/run-0.01/", "job_1")
    assert secret == tmp_path / "run-0.01" / "triggers.npz"
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600


def test_a_stored_name_cannot_choose_the_folder(tmp_path):
    saved = save(items("../../a.onnx", "/etc/.b", ".."), str(tmp_path), "job_1")
    assert saved == [tmp_path / "a.onnx", tmp_path / "b", tmp_path / "file"]


def test_each_certificate_in_a_folder_keeps_its_own_report(tmp_path):
    report = Saveable("report.html", lambda path: path.write_text("page"), is_companion=True)
    for out in (tmp_path / "a.json", tmp_path):
        save([*items("certificate.json"), report], str(out), "job_1")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"a.json", "a.report.html", "certificate.json", "certificate.report.html"}
