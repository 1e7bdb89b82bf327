import os
import tempfile
from pathlib import Path

import pytest

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically

NOBODY = 65534


def test_a_replaced_file_is_kept_as_the_backup(tmp_path):
    for content in (b"first", b"second", b"third"):
        write_atomically(tmp_path / "last", content, backup=tmp_path / "previous")
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert found == {"last": b"third", "previous": b"second"}


def test_a_forbidden_folder_is_loud_and_keeps_the_old_file():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "last")
        path.write_bytes(b"old")
        path.parent.chmod(0o555)
        os.seteuid(user or NOBODY)  # nothing is forbidden to root
        try:
            with pytest.raises(CifarLabError, match="Permission denied"):
                write_atomically(path, b"new")
        finally:
            os.seteuid(user)
        assert path.read_bytes() == b"old"
