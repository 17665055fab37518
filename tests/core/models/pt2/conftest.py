import pytest

from certmark_core.models.pt2.pt2_model import read_pt2
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support.pt2_files import Net, exported


@pytest.fixture(scope="session")
def sound():
    return exported(Net().eval())


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, input_shape=None):
        (tmp_path / "upload").write_bytes(content)
        return read_pt2(NamedFile("model.pt2", tmp_path / "upload"), input_shape)

    return read_bytes


@pytest.fixture
def refusal(read):
    """The words with which an archive is refused as unsupported."""

    def words(content, code="unsupported_pt2"):
        with pytest.raises(InputError) as caught:
            read(content)
        assert caught.value.code == code, caught.value
        return str(caught.value)

    return words
