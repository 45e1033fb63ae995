"""What a path to write stands for: a file to replace, a stream to add to, or some of the files in a folder."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from refrt.errors import InvalidInputError, quoted

PathLike: TypeAlias = str | os.PathLike[str]
Identity: TypeAlias = tuple[int, int]

_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d{1,9})")
_STANDARD_OUTPUTS = (1, 2)
_MAX_LINKS = 40


@dataclass(frozen=True)
class Folder:
    """A folder in which a save owns some names. All other files in it are the user's."""

    path: Path
    patterns: Sequence[str]
    """Relative paths, each of whose parts is a regular expression."""

    def files(self) -> list[Path]:
        """Those that an earlier save has left."""
        return [file for pattern in self.patterns for file in _matching(self.path, pattern.split("/"))]

    def claims(self, path: Path) -> bool:
        """Whether a save may need this real path, for a file or for a folder."""
        root = real(self.path)
        if not path.is_relative_to(root):
            return root.is_relative_to(path)
        names = path.relative_to(root).parts
        splits = (pattern.split("/") for pattern in self.patterns)
        return any(len(names) <= len(parts) and all(map(re.fullmatch, parts, names)) for parts in splits)


def _matching(path: Path, parts: list[str]) -> Iterator[Path]:
    if not parts:
        yield path
    elif path.is_dir():
        for name in sorted(os.listdir(path)):
            if re.fullmatch(parts[0], name):
                yield from _matching(path / name, parts[1:])


def real(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def identity(file: PathLike | int) -> Identity | None:
    """What all the names and descriptors of one regular file have in common. Nothing else has an identity."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def descriptor_of(path: PathLike) -> int | None:
    """The descriptor of this process that `path` names, as /dev/stdout does, or as `log` does under `>> log`."""
    if found := _names_descriptor(path):
        return int(found["number"]) if found["process"] in (None, str(os.getpid())) else None
    file = identity(path)
    return next((number for number in _STANDARD_OUTPUTS if file and identity(number) == file), None)


def is_stream(path: PathLike) -> bool:
    """Whether it is a pipe, a device or something that is held open, and so cannot be replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or bool(_names_descriptor(path)) or descriptor_of(path) is not None


def _names_descriptor(path: PathLike) -> re.Match[str] | None:
    """Links are followed one at a time, since that of a descriptor leads on to the file behind it."""
    step = Path(path)
    for _ in range(_MAX_LINKS):
        step = real(step.parent) / step.name
        if (found := _DESCRIPTOR.fullmatch(str(step))) or not os.path.islink(step):
            return found
        step = step.parent / os.readlink(step)
    raise _failure(errno.ELOOP)


def nearest_folder(folder: Path) -> Path:
    """The folder itself or, while it has yet to be made, the nearest one above it."""
    found = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not found.is_dir():
        raise _failure(errno.ENOTDIR)
    return found


def check_writable(target: PathLike | Folder) -> None:
    """Raise now what writing would raise later, as far as that can be foreseen."""
    path = target.path if isinstance(target, Folder) else target
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"a file to write is given by its path, not by {type(path).__name__}.")
    if "\0" in os.fsdecode(path):
        raise InvalidInputError(f"cannot write {quoted(path)}: a path cannot hold a null character.")
    with reported(path):
        if isinstance(target, Folder):
            _check_access(nearest_folder(real(path)))
        elif (descriptor := descriptor_of(path)) is not None:
            os.write(descriptor, b"")
        elif os.path.isdir(path) or os.fsdecode(path)[-1:] in ("", "/"):
            raise _failure(errno.EISDIR)
        else:
            _check_access(path)
            if not is_stream(path):
                _check_access(nearest_folder(real(path).parent))


def _check_access(path: PathLike) -> None:
    """A rename would replace even a file that its owner has made read-only."""
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise _failure(errno.EACCES)


def _failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


@contextlib.contextmanager
def reported(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot write {quoted(path)}: {error.strerror or error}.") from error
