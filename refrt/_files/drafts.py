"""Files that appear whole or not at all, and together.

Where Linux allows it, a draft has no name until it is complete, so that not even SIGKILL leaves one behind. Other
drafts lie in a hidden folder, which an error or a catchable signal removes.
"""

import contextlib
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Self

from refrt._files import signals
from refrt._files.targets import (
    Folder,
    PathLike,
    check_writable,
    descriptor_of,
    is_stream,
    nearest_folder,
    real,
    reported,
)
from refrt.errors import InvalidInputError, quoted

_DESCRIPTORS = "/proc/self/fd"
_MAX_NAMELESS = 64  # Each of them holds a descriptor.


class Drafts:
    """Gathers files, and puts them all in place when its block ends well. Add a file after those that it refers to."""

    def __init__(self) -> None:
        self._files: dict[Path, Path | int] = {}
        """For each target its draft: a hidden file, or the descriptor of one without a name."""
        self._streams: list[tuple[PathLike, BinaryIO]] = []
        self._folders: list[Folder] = []
        self._hidden: dict[int, Path] = {}
        self._numbers = itertools.count()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._cleanup:
            if failure is None:
                self._publish()

    @contextlib.contextmanager
    def open(self, path: PathLike, follow_link: bool = True) -> Iterator[BinaryIO]:
        """A file to fill, which can seek even if `path` is a stream.

        A link whose name refrt chose is not to be followed: what it leads to belongs to something else.
        """
        check_writable(path)
        name = Path(os.fsdecode(path))
        with reported(path):
            if is_stream(name):
                spool = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._streams.append((name, spool))
                yield spool
                return
            target = real(name) if follow_link else real(name.parent) / name.name
            if target in self._files:
                raise InvalidInputError(f"two results would go to {quoted(path)}.\nGive each a file of its own.")
            draft = self._files[target] = self._new_draft(target)
            with open(draft, "wb", closefd=isinstance(draft, Path)) as file:
                if target.exists():
                    os.chmod(draft, stat.S_IMODE(target.stat().st_mode))
                yield file

    def write(self, path: PathLike, content: bytes | str, follow_link: bool = True) -> None:
        with self.open(path, follow_link) as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)

    def write_folder(self, folder: Folder, files: Mapping[str, bytes | str]) -> None:
        """`files`, by their relative paths, in place of all that an earlier save left in the folder."""
        check_writable(folder)
        self._folders.append(folder)
        for name, content in files.items():
            self.write(folder.path / name, content, follow_link=False)

    def _new_draft(self, target: Path) -> Path | int:
        if len(self._files) < _MAX_NAMELESS and hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
            with contextlib.suppress(OSError):  # Not every file system has them.
                descriptor = os.open(nearest_folder(target.parent), os.O_TMPFILE | os.O_WRONLY, 0o666)
                self._cleanup.callback(os.close, descriptor)
                return descriptor
        return self._hidden_name(target)

    def _hidden_name(self, target: Path) -> Path:
        """A free name, in a private folder on the file system of `target`."""
        beside = nearest_folder(target.parent)
        if (device := beside.stat().st_dev) not in self._hidden:
            self._cleanup.enter_context(signals.unwinding())
            with signals.deferred():
                self._hidden[device] = Path(tempfile.mkdtemp(".part", ".", beside))
                self._cleanup.callback(_remove, self._hidden[device])
        return self._hidden[device] / str(next(self._numbers))

    def _publish(self) -> None:
        for path, spool in self._streams:
            with reported(path):
                _append(spool, path)
        if len(self._files) == 1 and not self._folders:
            ((target, draft),) = self._files.items()
            with reported(target):
                self._replace_one(target, draft)
        elif self._files or self._folders:
            with reported(self._folders[0].path if self._folders else [*self._files][-1]):
                self._replace_all()

    def _replace_one(self, target: Path, draft: Path | int) -> None:
        """A reader finds the old file or the new one at every moment."""
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(draft, int):
            with contextlib.suppress(FileExistsError):
                return _move(draft, target)
            _move(draft, draft := self._hidden_name(target))
        return _move(draft, target)

    def _replace_all(self) -> None:
        """All the old files go before a new one comes, so that not even SIGKILL leaves a mixture that looks whole."""
        earlier = [real(file.parent) / file.name for folder in self._folders for file in folder.files()]
        old = [path for path in dict.fromkeys([*reversed(self._files), *earlier]) if _is_replaceable(path)]
        aside = {path: self._hidden_name(path) for path in old}
        with signals.deferred(), contextlib.ExitStack() as undo:
            for path, hidden in aside.items():
                os.replace(path, hidden)
                undo.callback(os.replace, hidden, path)
            for target, draft in self._files.items():
                for parent in reversed([*itertools.takewhile(lambda path: not path.exists(), target.parents)]):
                    parent.mkdir(exist_ok=True)
                    undo.callback(_remove_if_empty, parent)
                _move(draft, target)
                undo.callback(target.unlink)
            undo.pop_all()
            for emptied in sorted({path.parent for path in earlier}, reverse=True):
                _remove_if_empty(emptied)


def _is_replaceable(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir() and not is_stream(path)


def _move(draft: Path | int, target: Path) -> None:
    if isinstance(draft, Path):
        os.replace(draft, target)
    else:  # The path is absolute; `src_dir_fd` only makes Python use the call that follows the link.
        os.link(f"{_DESCRIPTORS}/{draft}", target, src_dir_fd=draft)


def _remove(folder: Path) -> None:
    with signals.deferred():
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _append(content: BinaryIO, path: PathLike) -> None:
    """Through the descriptor itself if we hold it, so that its later writes go on from the end of ours."""
    descriptor = descriptor_of(path)
    for printed in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            printed.flush()
    content.seek(0)
    with open(path if descriptor is None else descriptor, "ab", closefd=descriptor is None) as stream:
        shutil.copyfileobj(content, stream)


@contextlib.contextmanager
def atomic_writer(path: PathLike) -> Iterator[BinaryIO]:
    """A file to fill, which takes the place of `path` only when the block ends well."""
    with Drafts() as drafts, drafts.open(path) as file:
        yield file


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with Drafts() as drafts:
        drafts.write(path, content)
