import errno
import os

import pytest

from steptime import SteptimeError
from steptime.spec.whole_file import open_whole, write_whole


def _fail_halfway(path, error):
    with open_whole(path) as file:
        file.write("half")
        raise error


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), SteptimeError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, error, raised):
    folder = tmp_path / "backups"
    folder.mkdir()
    (folder / "old.csv").write_text("old")
    for name in ("old.csv", "new.csv"):
        with pytest.raises(raised):
            _fail_halfway(folder / name, error)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"old.csv": "old"}


def test_links_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_whole(link, "é\n")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, b"\xc3\xa9\n", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_whole(tmp_path / "pipe", b"bytes")
    assert os.read(reader, 10) == b"bytes"
    os.close(reader)


def test_the_error_names_the_file(tmp_path):
    with pytest.raises(SteptimeError, match=r"cannot write .*absent/out\.csv: No such file"):
        write_whole(tmp_path / "absent" / "out.csv", "")
