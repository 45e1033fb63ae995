"""Where the bytes of large weights stay until a provider asks for them: in the model file, or in files beside it."""

import mmap
import os
import weakref
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np

from refrt import _forks
from refrt.errors import InvalidModelError, quoted
from refrt.model import formats
from refrt.values.arrays import Array

_MIN_MAPPED_BYTES = 1 << 20  # A mapping keeps its file open, and some exporters write a file for each tensor.


class OpenFile:
    """A large model file, read on demand.

    It is read, not mapped, because models are often overwritten in place, and a mapping would then crash the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        self._lock = _forks.lock()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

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
            raise InvalidModelError(
                f"{quoted(self._path)} was overwritten after it was loaded, and its weights are needed again.\n"
                "Load the model again."
            )
        return content

    def _read_into(self, target: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):  # Forked processes share the file's position, so it must not be used.
            return os.preadv(self._file.fileno(), [target], position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(target) or 0


class ExternalData:
    """The files that hold a model's external data, each mapped once."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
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
        path = file_beside(self._model_path, location)
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size < _MIN_MAPPED_BYTES:
                    content = file.read()
                    formats.refuse_placeholders(content[: formats.HEAD], f"its external data {quoted(location)}")
                    return np.frombuffer(content, np.uint8)
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise InvalidModelError(f"its external data {quoted(location)} is unreadable: {error.strerror}.") from error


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
