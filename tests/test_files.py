import os
import signal
import subprocess
import sys

import pytest

from refrt import InvalidInputError
from refrt._files import Drafts, Folder, atomic_writer, refuse_conflicts, write_atomically
from tests.cli.calling import contents


@pytest.fixture(autouse=True, params=["nameless", "hidden"])
def kind_of_draft(request, monkeypatch):
    if request.param == "hidden":
        monkeypatch.setattr("refrt._files.drafts._MAX_NAMELESS", 0)
    elif not hasattr(os, "O_TMPFILE"):
        pytest.skip("this system has no files without a name")
    return request.param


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


def save(folder, files):
    with Drafts() as drafts:
        drafts.write_folder(Folder(folder, [r"\d+", r"set\d/\d+"]), files)


def test_a_folder_loses_its_stale_files_and_keeps_the_users(tmp_path):
    save(tmp_path, {"1": "old", "2": "old", "set1/1": "old", "set2/1": "old", "set2/notes": "mine", "notes": "mine"})
    (tmp_path / "3").symlink_to("notes")
    save(tmp_path, {"1": "new", "3": "new"})
    assert contents(tmp_path) == {"1": b"new", "3": b"new", "set2": False, "set2/notes": b"mine", "notes": b"mine"}


def test_a_folder_may_have_more_files_than_a_process_has_descriptors(tmp_path):
    save(tmp_path, {str(number): "x" for number in range(1100)})
    assert len(contents(tmp_path)) == 1100


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_at_any_step_brings_the_old_folder_back(tmp_path, monkeypatch, failing):
    save(tmp_path, {"1": "old", "2": "old"})
    before, steps = contents(tmp_path), iter(range(100))

    def unreliable(function):
        def step(*arguments, **keywords):
            if next(steps) == failing:
                raise OSError(28, "No space left on device")
            return function(*arguments, **keywords)

        return step

    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, unreliable(getattr(os, name)))
    with pytest.raises(InvalidInputError, match="No space"):
        save(tmp_path, {"1": "new", "set1/1": "new", "3": "new"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "strongest"])
def test_a_signal_leaves_no_draft_and_still_ends_the_process(tmp_path, kind_of_draft, name):
    if name == "strongest":
        name = "SIGKILL" if kind_of_draft == "nameless" else "SIGUSR1"
    program = f"""
import signal
from refrt._files import atomic_writer, drafts
signal.signal(signal.SIGHUP, signal.SIG_DFL), signal.signal(signal.SIGINT, signal.default_int_handler)
drafts._MAX_NAMELESS = {int(kind_of_draft == "nameless")}
with atomic_writer("new/file") as file:
    file.write(b"half")
    signal.raise_signal(signal.{name})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, contents(tmp_path)) == (-getattr(signal, name), {})


def test_a_signal_waits_until_all_files_are_in_place(tmp_path, monkeypatch):
    save(tmp_path, {"1": "old", "2": "old"})
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGUSR1)))
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append([(tmp_path / name).read_text() for name in "12"]))
    try:
        save(tmp_path, {"1": "new", "2": "new"})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen[0] == ["new", "new"]


@pytest.mark.skipif(sys.platform != "linux", reason="it names descriptors through /proc")
@pytest.mark.parametrize("mode", ["ab", "r+b"])
@pytest.mark.parametrize("spelling", ["/dev/fd/{}", "/proc/self/fd/{}", "/proc/thread-self/fd/{}", "/dev/../dev/fd/{}"])
def test_an_open_file_is_added_to(tmp_path, mode, spelling):
    (log := tmp_path / "log").write_text("earlier ")
    with log.open(mode, buffering=0) as file:
        (tmp_path / "link").symlink_to(spelling.format(file.fileno()))
        write_atomically(spelling.format(file.fileno()), "one ")
        write_atomically(tmp_path / "link", "two ")
        file.write(b"later")
    assert log.read_text() == "earlier one two later"


def test_a_descriptor_for_reading_is_refused(tmp_path):
    (path := tmp_path / "file").write_text("kept")
    with path.open() as file, pytest.raises(InvalidInputError, match="cannot write"):
        write_atomically(f"/dev/fd/{file.fileno()}", "new")
    assert path.read_text() == "kept"


def test_a_named_pipe_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, "through")
        assert (reader.read(), pipe.is_fifo()) == (b"through", True)


@pytest.mark.parametrize("other", ["./a", "a/below", "link", "folder", "folder/1", "folder/set1/2", "."])
def test_two_results_cannot_share_a_place(tmp_path, other):
    (tmp_path / "link").symlink_to("a")
    written = [tmp_path / "a", Folder(tmp_path / "folder", [r"\d+", r"set\d/\d+"]), os.devnull, os.devnull]
    refuse_conflicts([], [*written, tmp_path / "folder/report"])
    with pytest.raises(InvalidInputError):
        refuse_conflicts([], [*written, tmp_path / other])
