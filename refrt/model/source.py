"""Opens a model, in any form that a user may hold it, and says what a file is when it is none."""

import functools
import io
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError, LimitError, RefrtError, UnsupportedError, quoted
from refrt.model import formats, wire
from refrt.model.build import IR_VERSIONS_WITHOUT_OPSETS, build_model
from refrt.model.storage import ALIGNMENT, ExternalData, OpenFile, borrowed, private_file
from refrt.model.tensors import HeldBytes, TensorReader
from refrt.model.types import read_metadata
from refrt.model.write import hold_weights
from refrt.values.arrays import Array

_T = TypeVar("_T")
ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | ir.Model

_MAX_BYTES_READ_WHOLE = 32 << 20
_MAX_STREAM_BYTES = 2 << 30  # No model in one message is larger.


class ModelSource:
    """An opened ONNX model. It is never changed: each `build` gives a new graph, and all of them share the weights."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        held: Sequence[HeldBytes | ir.TensorProtocol] = (),
        path: Path | None = None,
        lasting: bool = False,
    ) -> None:
        if proto.ir_version > onnx.IR_VERSION:
            raise UnsupportedError(
                f"the model has IR version {proto.ir_version}, but the installed onnx reads up to {onnx.IR_VERSION}.\n"
                "Upgrade onnx, or export the model for an older version."
            )
        self.path = path
        self._proto = proto
        self._tensors = TensorReader(held, ExternalData(path, lasting))

    @property
    def proto(self) -> onnx.ModelProto:
        """The message as the file has it, but without the content of large tensors. Do not change it."""
        return self._proto

    @property
    def metadata(self) -> dict[str, str]:
        return read_metadata(self._proto)

    def build(self) -> ir.Model:
        return build_model(self._proto, self._tensors)

    def build_with(self, initializers: Mapping[str, Array], external: ExternalData) -> ir.Model:
        """A graph with copies of these initializers in place of its own, and with its external data from elsewhere."""
        return build_model(self._proto, self._tensors.supplied_with(initializers, external))

    def close(self) -> None:
        """Let go of the weights and their files. The graphs that it has built can no longer read the large ones."""
        self._tensors.release()
        self._proto, self._tensors = onnx.ModelProto(), TensorReader((), ExternalData(None))


def open_model(model: ModelLike, *, lasting: bool = False) -> ModelSource:
    """With `lasting`, its weights stay what they are, whatever happens to their files once it has been built."""
    if isinstance(model, ir.Model):
        try:
            proto, held = hold_weights(model)
            return ModelSource(proto, _detached(held) if lasting else held)
        except RefrtError:
            raise
        except Exception as error:  # The IR lets a model hold anything.
            raise InvalidModelError(f"the model cannot be written as ONNX: {quoted(error)}.") from error
    if isinstance(model, onnx.ModelProto):
        try:
            model = model.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise InvalidModelError("the model is too large for one message.\nSave it with external data.") from error
    if isinstance(model, bytes | bytearray | memoryview):
        return _from_bytes(bytes(model), "the model", None)
    if not isinstance(model, str | os.PathLike):
        raise InvalidInputError(
            f"a model is a path, bytes, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}."
        )
    return _from_path(os.fsdecode(model), lasting)


def _detached(held: Sequence[ir.TensorProtocol]) -> Sequence[HeldBytes | ir.TensorProtocol]:
    """The IR's own external tensors would map the user's files, and by paths that may be relative."""
    external = [tensor for tensor in held if isinstance(tensor, ir.ExternalTensor)]
    size, starts = sum(tensor.nbytes for tensor in external), {}
    if not 0 < size <= limits.MAX_COPIED_BYTES:
        return held

    def fill(file: BinaryIO) -> None:
        for tensor in external:
            starts[id(tensor)] = file.seek(file.tell() + -file.tell() % ALIGNMENT)
            tensor.tofile(file)

    def content(tensor: ir.TensorProtocol) -> HeldBytes:
        part = np.frombuffer(tensor.tobytes(), np.uint8) if whole is None else whole[starts[id(tensor)] :]
        return HeldBytes(tensor.nbytes, part[: tensor.nbytes].view)

    copy = private_file(size, fill)
    whole = None if copy is None else np.frombuffer(OpenFile(Path(external[0].path), copy).mapped(), np.uint8)
    return [content(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor for tensor in held]


def _from_path(given: str, lasting: bool) -> ModelSource:
    path, label = Path(given).absolute(), quoted(given)
    if _is_stream(given):
        return _from_bytes(read_file(given), label, None)
    head = read_file(given, formats.HEAD)
    if path.stat().st_size <= _MAX_BYTES_READ_WHOLE or formats.text_format(head, path.suffix):
        return _from_bytes(read_file(given), label, path, lasting)
    formats.refuse_impostors(head, label)
    file = OpenFile(path)
    proto, spans = _parse(file, label)
    if lasting and len(file) <= limits.MAX_COPIED_BYTES:
        held = [HeldBytes(copy.size, functools.partial(borrowed, copy)) for copy in file.copies(spans)]
    else:
        held = [HeldBytes(len(span), functools.partial(file.read, span)) for span in spans]
    return ModelSource(proto, held, path, lasting)


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether the path names a pipe or a device, which can be read only once."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def rereadable(model: _T) -> _T | bytes:
    """The model itself or, if it comes through a pipe, its bytes."""
    return read_file(model) if isinstance(model, str | os.PathLike) and _is_stream(model) else model


def stands_alone(content: bytes) -> bool:
    """Whether it is binary ONNX with no external data, and so can be copied as it is."""
    try:
        open_model(content).build()
    except RefrtError:
        return False
    return True


def read_file(path: str | os.PathLike[str], size: int = -1) -> bytes:
    """A model file's bytes, or the first `size` of them."""
    try:
        with open(path, "rb") as file:
            return _drained(file, path) if size < 0 and _is_stream(path) else file.read(size)
    except FileNotFoundError:
        raise InvalidModelError(f"there is no file {quoted(os.fsdecode(path))}.\n{_remedy_for_missing(path)}") from None
    except IsADirectoryError:
        raise InvalidModelError(f"{quoted(os.fsdecode(path))} is a folder.\nGive the model file within it.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidModelError(f"cannot read {quoted(os.fsdecode(path))}: {reason}.") from error


def _remedy_for_missing(path: str | os.PathLike[str]) -> str:
    if os.path.islink(path):
        return "It is a link to a file that is gone; download the model again."
    return "Download the model first: refrt uses no network." if "://" in os.fsdecode(path) else "Check the path."


def _drained(stream: BinaryIO, path: str | os.PathLike[str]) -> bytes:
    content = io.BytesIO()
    while content.write(stream.read(1 << 20)):
        if content.tell() > _MAX_STREAM_BYTES:
            raise LimitError(f"{quoted(os.fsdecode(path))} gives more than 2 GiB.\nSave the model to a file first.")
    return content.getvalue()


def _from_bytes(data: bytes, label: str, path: Path | None, lasting: bool = False) -> ModelSource:
    formats.refuse_impostors(data[: formats.HEAD], label)
    if form := formats.text_format(data[: formats.HEAD], path.suffix if path else ""):
        data = formats.parse_text(data, form, label)
    proto, spans = _parse(data, label)
    held = [HeldBytes(len(s), functools.partial(np.frombuffer, data, np.uint8, len(s), s.start)) for s in spans]
    return ModelSource(proto, held, path, lasting)


def _parse(data: wire.Buffer, label: str) -> tuple[onnx.ModelProto, list[range]]:
    """The message without its large weights, and where those lie."""
    try:
        message, spans = wire.split_weights(data)
        proto = onnx.ModelProto.FromString(message)
    except (wire.WireError, DecodeError) as error:
        if isinstance(error, wire.TruncatedError) and data[:1] == formats.BINARY_START:
            raise InvalidModelError(f"{label} is truncated: {error}.\nDownload or export it again.") from error
        if "depth" in str(error).lower():
            raise LimitError(f"{label} nests its subgraphs too deeply for protobuf, which reads about 30.") from error
        raise formats.unreadable(data[: formats.HEAD], label) from error
    if not proto.HasField("graph"):
        raise InvalidModelError(f"{label} holds no graph: it is truncated, or not an ONNX model.\nExport it again.")
    if not proto.opset_import and proto.ir_version not in IR_VERSIONS_WITHOUT_OPSETS and proto.graph.node:
        raise InvalidModelError(f"{label} declares no opset: it is truncated, or incomplete.\nExport it again.")
    return proto, spans
