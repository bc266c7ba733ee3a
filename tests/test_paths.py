import errno
import os
from pathlib import Path

import pytest

from workbench.errors import WorkbenchError
from workbench.paths import write_file


def disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace"])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_stump(tmp_path, monkeypatch, step):
    (tmp_path / "old").write_bytes(b"old")
    monkeypatch.setattr(step, disk_full)
    for name, replace in (("old", True), ("new", True), ("new", False)):
        with pytest.raises(WorkbenchError, match=f"{name} could not be written: No space"):
            write_file(tmp_path / name, b"data", replace)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old"}


def test_of_two_writers_at_once_the_second_is_told(tmp_path, monkeypatch):
    def other_writer(descriptor):
        monkeypatch.undo()
        write_file(tmp_path / "file", b"first", replace=False)

    monkeypatch.setattr(os, "fsync", other_writer)
    with pytest.raises(WorkbenchError, match="file exists"):
        write_file(tmp_path / "file", b"second", replace=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_replaced_file_stays_private_and_its_link_stays_a_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    write_file(tmp_path / "link", b"data", replace=True)
    assert (tmp_path / "file").read_bytes() == b"data" and (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write_file(Path(f"/dev/fd/{writer}"), b"data", replace=True)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read() == b"data"
