import os

import pytest

from refrt import InvalidInputError
from refrt._files import atomic_writer, write_atomically


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(path := tmp_path / "new" / "file", "old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_atomically(link, "é")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, link.is_symlink()) == ("é".encode(), 0o600, True)


@pytest.mark.parametrize("name", [".", "file/below", "a\0b"])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInputError, match="cannot write"):
        write_atomically(tmp_path / name, b"")


def test_what_is_no_path_is_refused():
    with pytest.raises(InvalidInputError, match="not by int"):
        write_atomically(5, b"")


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    with atomic_writer(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
