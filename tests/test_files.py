import os
import tempfile
from pathlib import Path

import pytest

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically, write_csv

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


def test_a_table_gets_its_folder_and_loses_no_name(tmp_path):
    write_csv(path := tmp_path / "new" / "table.csv", [["=1", "caf\udce9", "猫"], [-1]])
    assert path.read_bytes() == "'=1,caf\\udce9,猫\r\n-1\r\n".encode()


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_csv(pipe, [["a", 1]])
    assert (os.read(reader, 100), pipe.is_fifo()) == (b"a,1\r\n", True)
    os.close(reader)
