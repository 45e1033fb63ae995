"""Where the bytes of large weights stay until a provider asks for them: in the model file, or in files beside it.

Files are often overwritten in place, which would change a mapping's content or crash whoever reads it. So a model that
must last reads from private copies. Those are temporary files without a name, which end with their last reader.
"""

import contextlib
import io
import itertools
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO, overload

import numpy as np

from refrt import _forks, limits
from refrt.errors import InvalidModelError, quoted
from refrt.model import formats
from refrt.values.arrays import Array
from refrt.values.memory import owner

ALIGNMENT = 64
_MIN_MAPPED_BYTES = 1 << 20  # A mapping keeps its file open, and some exporters write a file for each tensor.
_MIN_RETURNED_BYTES = 1 << 16
_BLOCK, _PAGE = 1 << 20, 1 << 12


class OpenFile:
    """A large file, read on demand. `path` is what messages call it."""

    def __init__(self, path: Path, file: BinaryIO | None = None) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0) if file is None else file
        weakref.finalize(self, self._file.close).atexit = False
        self._stamp = self._current_stamp()
        self._lock = _forks.lock()
        self._page = -1, b""

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return self._stamp[0]

    @overload
    def __getitem__(self, place: int) -> int: ...
    @overload
    def __getitem__(self, place: slice) -> bytes: ...
    def __getitem__(self, place: int | slice) -> int | bytes:
        """As of bytes, for a parser. A mapping would crash it if the file were cut short meanwhile."""
        if isinstance(place, slice):
            return self.read(range(len(self))[place]).tobytes()
        page, offset = divmod(place, _PAGE)
        if page != self._page[0]:
            self._page = page, self[page * _PAGE : (page + 1) * _PAGE]
        return self._page[1][offset]

    def copies(self, spans: Sequence[range]) -> list[Array]:
        """These parts, aligned, as they are now: mapped from a private file or, without room for one, in memory."""
        *starts, size = itertools.accumulate((len(span) + -len(span) % ALIGNMENT for span in spans), initial=0)

        def fill(target: BinaryIO) -> None:
            for span, start in zip(spans, starts, strict=True):
                for done in range(0, len(span), _BLOCK):
                    block = self.read(span[done : done + _BLOCK])
                    if block[:64].any() or block.any():  # A sparse file stays sparse.
                        target.seek(start + done)
                        target.write(block.data)
            target.truncate(size)

        if not spans or (copy := private_file(size, fill)) is None:
            return [self.read(span) for span in spans]
        whole = np.frombuffer(OpenFile(self._path, copy).mapped(), np.uint8)
        return [whole[start : start + len(span)] for span, start in zip(spans, starts, strict=True)]

    def mapped(self) -> mmap.mmap:
        try:
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise InvalidModelError(f"cannot read {quoted(self._path)}: {error.strerror}.") from error

    def read(self, span: range) -> Array:
        content = np.empty(len(span), np.uint8)
        done = 0
        while done < len(span) and (count := self._read_into(content[done:].data, span.start + done)):
            done += count
        if done < len(span) or self._current_stamp() != self._stamp:
            raise InvalidModelError(f"{quoted(self._path)} was changed while it was being read.\nLoad the model again.")
        return content

    def _read_into(self, target: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):  # Forked processes share the file's position, so it must not be used.
            return os.preadv(self._file.fileno(), [target], position)
        with self._lock, io.FileIO(self._file.fileno(), closefd=False) as file:
            file.seek(position)
            return file.readinto(target) or 0


def private_file(size: int, fill: Callable[[BinaryIO], object]) -> BinaryIO | None:
    """A temporary file that `fill` has written, or None if it cannot be made or would take most of the free space."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as unfinished:
        if 2 * size <= shutil.disk_usage(tempfile.gettempdir()).free:
            file = unfinished.enter_context(tempfile.TemporaryFile(prefix="refrt-"))
            fill(file)
            file.flush()
            unfinished.pop_all()
            return file
    return None


def borrowed(view: Array) -> Array:
    """The same bytes. If they are mapped, their pages leave the process's memory once nobody holds the result."""
    whole = owner(view)
    mapping = getattr(whole.base, "obj", None)
    if not isinstance(mapping, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED") or view.size < _MIN_RETURNED_BYTES:
        return view
    start = view.ctypes.data - whole.ctypes.data
    loan, lead = np.frombuffer(mapping, np.uint8, view.size, start), start % mmap.PAGESIZE
    weakref.finalize(loan, _drop_pages, mapping, start - lead, view.size + lead).atexit = False
    return loan


def _drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # A process may have locked its pages.
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


class ExternalData:
    """The files that hold a model's external data, each mapped once. `lasting` makes them outlive any change."""

    def __init__(self, model_path: Path | None, lasting: bool = False, held: Mapping[str, bytes] | None = None) -> None:
        """`held` has the content of files that are in memory, by their names."""
        self._model_path, self._lasting = model_path, lasting
        self._held = {os.path.normpath(name): content for name, content in (held or {}).items()}
        self._maps: dict[str, Array] = {}

    def view(self, location: str, offset: int, length: int) -> Array:
        if location not in self._maps:
            self._maps[location] = self._map(location)
        content = self._maps[location]
        if offset + length > content.size:
            raise InvalidModelError(
                f"its external data {quoted(location)} has {content.size:,} bytes, but must reach byte "
                f"{offset + length:,}.\nThe file is cut short or belongs to another model; fetch it again."
            )
        return content[offset : offset + length]

    def _map(self, location: str) -> Array:
        if (content := self._held.get(os.path.normpath(location))) is not None:
            return np.frombuffer(content, np.uint8)
        path = file_beside(self._model_path, location)
        try:
            if path.stat().st_size >= _MIN_MAPPED_BYTES:
                file = OpenFile(path)
                if self._lasting and len(file) <= limits.MAX_COPIED_BYTES:
                    return file.copies([range(len(file))])[0]
                return np.frombuffer(file.mapped(), np.uint8)
            content = path.read_bytes()
        except OSError as error:
            raise InvalidModelError(f"its external data {quoted(location)} is unreadable: {error.strerror}.") from error
        formats.refuse_placeholders(content[: formats.HEAD], f"its external data {quoted(location)}")
        return np.frombuffer(content, np.uint8)


def file_beside(model_path: Path | None, location: str) -> Path:
    """The file that a model names by a relative path, refused unless it lies in the model's folder.

    A symbolic link may also lead into the folder where the model file really is, as in a Hugging Face cache.
    """
    shown = f"the file {quoted(location)}"
    forms = PurePosixPath(location), PureWindowsPath(location)
    if not location or "\0" in location or any(form.anchor or ".." in form.parts for form in forms):
        raise InvalidModelError(
            f'it refers to {shown}, but such a path must be relative and free of "..".\n'
            "Save the model with its data in its own folder."
        )
    if model_path is None:
        raise InvalidModelError(f"it refers to {shown}, but the model has no folder.\nLoad the model by its path.")
    if not os.path.lexists(model_path.parent / location):
        location = location.replace("\\", "/")  # As a model that was saved on Windows has it.
    path = Path(os.path.realpath(model_path.parent / location))
    if not any(path.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise InvalidModelError(
            f"it refers to {shown}, a link that leads out of the model's folder.\nCopy the file beside the model."
        )
    if not os.path.isfile(path):
        raise InvalidModelError(
            f"it refers to {shown}, which is missing from {quoted(model_path.parent)}.\nPut it beside the model."
        )
    return path
