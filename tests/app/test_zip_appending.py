import io
import os
import zipfile

import pytest

from certmark_app.zip_appending import appended


@pytest.mark.parametrize("size", [0, 1000, (4 << 20) - 100, 9 << 20])
@pytest.mark.parametrize("chunk", [1 << 20, 3_333_333])
def test_the_stream_is_what_zipfile_makes_of_the_whole_file(size, chunk):
    def add(archive):
        archive.writestr(zipfile.ZipInfo("envelope"), b"signed")

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("x", "w", force_zip64=True) as member:
        member.write(os.urandom(size))
    before = file.getvalue()
    with zipfile.ZipFile(file, "a") as archive:
        add(archive)

    chunks = (before[at : at + chunk] for at in range(0, len(before), chunk))
    assert b"".join(appended(chunks, len(before), add)) == file.getvalue()
