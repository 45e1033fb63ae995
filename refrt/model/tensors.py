"""Converts between `TensorProto`s, the IR's tensors and read-only NumPy arrays."""

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError, quoted
from refrt.model.storage import ExternalData, borrowed
from refrt.model.wire import HELD_KEY, LARGE
from refrt.values import dtypes
from refrt.values.arrays import Array, describe, read_only
from refrt.values.dtypes import DType

_MAX_ELEMENTS = 1 << 58  # NumPy cannot index more, even in an empty array.
_MAX_DIGITS = 19  # Of an offset or a length.
_MAX_ELEMENTS_IN_A_NUMBER = 4  # Two-bit types are packed that tightly.


def to_array(tensor: ir.TensorProtocol) -> Array:
    """A tensor's content. A large one is read anew once nobody holds it, so keep the array while it is needed."""
    if isinstance(tensor, ir.StringTensor):
        return read_only(_strings(tensor.string_data(), tensor.shape.numpy()))
    try:
        array = np.asarray(tensor.numpy())
    except (OSError, ValueError) as error:  # An IR model of the user's may point at a file that is gone.
        raise InvalidModelError(f"tensor {quoted(tensor.name)} cannot be read: {quoted(error)}.") from error
    return read_only(array) if array.flags.writeable else array


def from_array(array: Array, name: str | None = None) -> ir.TensorProtocol:
    if array.dtype == dtypes.STRING:
        encoded = [text.encode(errors="surrogateescape") for text in array.flat]
        return ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=name)
    return ir.Tensor(array, ir.DataType(dtypes.to_code(array.dtype)), name=name)


def deferred(compute: Callable[[], Array], dtype: DType, shape: Sequence[int], name: str | None) -> ir.TensorProtocol:
    """A tensor that is computed when asked for, and shared for as long as anybody holds its array."""
    last: weakref.ref[Array] | None = None

    def load() -> ir.TensorProtocol:
        nonlocal last
        array = None if last is None else last()
        if array is None:
            array = read_only(compute())
            last = weakref.ref(array)
        return from_array(array, name)

    return ir.LazyTensor(load, ir.DataType(dtypes.to_code(dtype)), ir.Shape(shape), cache=False, name=name)


@dataclass(eq=False)
class HeldBytes:
    """The raw content of a tensor that was cut out of its model's message."""

    size: int
    read: Callable[[], Array]

    def release(self) -> None:
        self.read = _released


def _released() -> Array:
    raise InvalidInputError("the model is closed.\nLoad it again.")


class TensorReader:
    """Reads one model's tensors, and checks each against its declared size before anything is allocated."""

    def __init__(self, held: Sequence[HeldBytes | ir.TensorProtocol], external: ExternalData) -> None:
        self._held = {str(index): item for index, item in enumerate(held)}
        self._external = external
        self._given: Mapping[str, Array] = {}
        self._shared: dict[tuple[object, ...], ir.TensorProtocol] = {}
        self._read_from: weakref.WeakSet[HeldBytes] = weakref.WeakSet()

    def release(self) -> None:
        """Cut its large tensors off from their content, whichever graphs still hold them."""
        for held in list(self._read_from):
            held.release()

    def supplied_with(self, given: Mapping[str, Array], external: ExternalData) -> "TensorReader":
        """A reader of the same model, which takes these initializers by name, and other external data."""
        reader = TensorReader(list(self._held.values()), external)
        reader._given = given
        return reader

    def initializer(self, proto: TensorProto) -> ir.TensorProtocol:
        if (given := self._given.get(proto.name)) is None:
            return self.dense(proto)
        dtype = dtypes.from_code(proto.data_type)
        if (given.dtype, given.shape) != (dtype, tuple(proto.dims)):
            raise InvalidInputError(
                f"initializer {quoted(proto.name)} is {dtypes.display_name(dtype)}{list(proto.dims)}, "
                f"but its replacement is {describe(given)}.\nGive one of the same type and shape."
            )
        return from_array(read_only(given.copy()), proto.name)

    def dense(self, proto: TensorProto) -> ir.TensorProtocol:
        try:
            return self._read(proto)
        except InvalidModelError as error:
            raise InvalidModelError(f"tensor {quoted(proto.name)}: {error}") from error

    def sparse(self, proto: onnx.SparseTensorProto) -> ir.TensorProtocol:
        values, indices = to_array(self.dense(proto.values)), to_array(self.dense(proto.indices))
        shape = _shape(proto.dims)
        limits.check_tensor_size(shape, values.itemsize)
        dense = np.full(shape, "", object) if values.dtype == dtypes.STRING else np.zeros(shape, values.dtype)
        target = dense.reshape(-1) if indices.ndim == 1 else dense
        coordinates = indices[:, None] if indices.ndim == 1 else indices
        fits = values.ndim == 1 and coordinates.shape == (values.size, target.ndim) and indices.dtype.kind in "iu"
        if not fits or (coordinates < 0).any() or (coordinates >= target.shape).any():
            raise InvalidModelError(
                f"the indices of sparse tensor {quoted(proto.values.name)} do not fit {list(shape)}."
            )
        if values.size:
            target[tuple(coordinates.T)] = values
        return from_array(dense, proto.values.name)

    def _read(self, proto: TensorProto) -> ir.TensorProtocol:
        dtype, shape = dtypes.from_code(proto.data_type), _shape(proto.dims)
        entries = {entry.key: entry.value for entry in proto.external_data}
        if HELD_KEY not in entries and (proto.data_location != TensorProto.EXTERNAL or proto.raw_data):
            array = _inline(proto, dtype, shape)
            if array.nbytes < LARGE or dtype == dtypes.STRING:
                return from_array(array, proto.name)
            self._read_from.add(held := HeldBytes(array.nbytes, array.view))
            return deferred(lambda: held.read(), dtype, shape, proto.name)
        key = (*entries.items(), dtype, shape)
        if key not in self._shared:
            self._shared[key] = self._outside(entries, dtype, shape, proto.name)
        return self._shared[key]

    def _outside(self, entries: dict[str, str], dtype: DType, shape: tuple[int, ...], name: str) -> ir.TensorProtocol:
        held = self._held.get(entries.get(HELD_KEY, ""))
        if held is None:
            held = self._mapped(entries, _stored_size(dtype, shape))
        if not isinstance(held, HeldBytes):
            return held
        _check_size(held.size, dtype, shape)
        self._read_from.add(held)
        return deferred(lambda: _from_raw(held.read(), dtype, shape), dtype, shape, name)

    def _mapped(self, entries: dict[str, str], size: int) -> HeldBytes:
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not (_is_count(offset) and _is_count(length)):
            raise InvalidModelError(f"its external data has the offset {quoted(offset)} and length {quoted(length)}.")
        view = self._external.view(os.fsdecode(entries.get("location", "")), int(offset), int(length) or size)
        return HeldBytes(view.size, lambda: borrowed(view))


def read_tensor(proto: TensorProto) -> Array:
    """The content of a tensor that stands alone, as in a test-data file."""
    return to_array(TensorReader((), ExternalData(None)).dense(proto))


def _is_count(text: str | bytes) -> bool:
    return isinstance(text, str) and text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS


def _shape(sizes: Sequence[int]) -> tuple[int, ...]:
    if len(sizes) > limits.MAX_AXES or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= _MAX_ELEMENTS:
        raise InvalidModelError(f"no tensor can have the shape {list(sizes[:16])}.")
    return tuple(sizes)


def _stored_size(dtype: DType, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtypes.bit_width(dtype) // 8)


def _check_size(size: int, dtype: DType, shape: tuple[int, ...]) -> None:
    if dtype == dtypes.STRING:
        raise InvalidModelError("strings cannot be stored as raw data.")
    if size != (expected := _stored_size(dtype, shape)):
        raise InvalidModelError(
            f"it holds {size:,} bytes, but {dtypes.display_name(dtype)}{list(shape)} needs {expected:,}.\n"
            "The model is damaged; export or fetch it again."
        )


def _from_raw(raw: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    bits = dtypes.bit_width(dtype)
    if bits < 8:
        raw = _unpack(raw, bits, math.prod(shape))
    elif dtype == dtypes.BOOL:
        raw = raw != 0
    array = raw.view(dtype).reshape(shape)
    return array if array.flags.aligned else array.copy()


def _unpack(raw: Array, bits: int, count: int) -> Array:
    """One byte for each `bits`-bit field of a stream that starts at the lowest bit."""
    if 8 % bits == 0:
        fields = raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)
    else:
        stream = np.unpackbits(raw, count=count * bits, bitorder="little")
        fields = np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")
    unpacked: Array = fields.reshape(-1)[:count]
    return unpacked


def _inline(proto: TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
    if raw := proto.raw_data:
        _check_size(len(raw), dtype, shape)
        return _from_raw(np.frombuffer(raw, np.uint8), dtype, shape)
    count = math.prod(shape)
    if count == 0:
        return np.empty(shape, dtype)
    held = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type)))
    misfit = InvalidModelError(f"its {held:,} stored values do not fill {dtypes.display_name(dtype)}{list(shape)}.")
    if held * _MAX_ELEMENTS_IN_A_NUMBER < count or (dtype == dtypes.STRING and held != count):
        raise misfit
    try:
        if dtype == dtypes.BOOL:
            return np.array(proto.int32_data, bool).reshape(shape)
        return _strings(proto.string_data, shape) if dtype == dtypes.STRING else numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError) as error:
        raise misfit from error


def _strings(encoded: Sequence[bytes], shape: Sequence[int]) -> Array:
    return np.array([text.decode(errors="surrogateescape") for text in encoded], object).reshape(shape)
