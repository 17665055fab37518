import pytest

from support.model_files import Files


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)
