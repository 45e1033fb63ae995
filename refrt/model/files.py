"""Lists the files that a model consists of, so that nothing is written over one of them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from refrt._files import PathLike
from refrt.errors import RefrtError
from refrt.model import formats, wire
from refrt.model.storage import OpenFile

_LOCATION, _CONTEXT_FILE = "location", "ep_cache_context"
_MAX_NAME_LENGTH = 4096


def files_of(model: PathLike | None) -> Iterator[Path]:
    """The model's own file, its external data at any depth, and the binaries of its EPContext nodes.

    No graph is built, so a model that cannot be loaded keeps its files too.
    """
    if model is None or not os.path.isfile(model):
        return
    yield (path := Path(model))
    with contextlib.suppress(OSError, ValueError, DecodeError, RefrtError):  # It is no ONNX, and so names no files.
        message = _without_weights(path)
        if _LOCATION.encode() in message or _CONTEXT_FILE.encode() in message:
            for name in set(map(os.fsdecode, _file_names(onnx.ModelProto.FromString(message)))):
                for folder in {path.parent, path.resolve().parent}:
                    yield from {folder / name, folder / name.replace("\\", "/")}


def _without_weights(path: Path) -> bytes:
    data = OpenFile(path)
    if form := formats.text_format(data[: formats.HEAD], path.suffix):
        return formats.parse_text(data[:], form, path.name)
    return wire.split_weights(data)[0]


def _file_names(message: Message) -> Iterator[str | bytes]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == _LOCATION)
    elif isinstance(message, onnx.AttributeProto) and message.name == _CONTEXT_FILE:
        if len(message.s) <= _MAX_NAME_LENGTH:
            yield message.s
    else:
        for field, value in message.ListFields():
            if field.message_type is not None:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _file_names(inner)
