"""Reads a .tflite file into plain records, in which every index is known to be valid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError, quoted
from refrt.tflite import schema, weights
from refrt.tflite.flatbuffer import Bytes, Table
from refrt.tflite.interface import is_tflite
from refrt.values.arrays import Array

_VERSION = 3
_MAX_AXES = 32
_BLOCKWISE, _MULTI_AXIS = 2, 3
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale. Both are scalars, vectors along `axis`, or one for each `block` on it."""

    scale: Array
    zero_point: Array
    axis: int | None = None
    block: int = 0


@dataclass(frozen=True)
class Tensor:
    name: str
    element: schema.ElementType
    shape: tuple[int, ...]
    """As the converter saw it. Only for constants, variables and inputs is it binding."""
    signature: tuple[int | None, ...] | None
    """The shape with None for each size that may vary, if the file gives one."""
    is_variable: bool
    quantization: Quantization | None
    raw: Array | None
    sparsity: weights.Sparsity | None

    def content(self) -> Array | None:
        return None if self.raw is None else weights.decode(self.raw, self.element, self.shape, self.sparsity)


@dataclass(frozen=True)
class Operator:
    name: str
    """A builtin's name, or a custom operator's code."""
    is_custom: bool
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: SimpleNamespace
    custom_options: bytes


@dataclass(frozen=True)
class Subgraph:
    name: str
    tensors: Sequence[Tensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: Sequence[tuple[str, int]]
    outputs: Sequence[tuple[str, int]]


@dataclass(frozen=True)
class Model:
    description: str
    subgraphs: Sequence[Subgraph]
    signatures: dict[str, Signature]


def read_model(data: bytes, label: str = "the model") -> Model:
    if not is_tflite(data):
        raise InvalidModelError(f'{label} is not a TFLite model: it lacks the mark "TFL3".\nGive a .tflite file.')
    try:
        return _model(Table.root(Bytes(data), "the root table"))
    except InvalidModelError as error:
        raise InvalidModelError(f"{label} is truncated or corrupt: {error}\nDownload or convert it again.") from None


def _model(root: Table) -> Model:
    if (version := root.scalar(0, "I")) != _VERSION:
        raise InvalidModelError(f"its schema version is {version}, not {_VERSION}.")
    codes = [_operator_code(table) for table in root.tables(1, "operator code")]
    buffers = [_buffer(table) for table in root.tables(4, "buffer")]
    subgraphs = [_subgraph(table, codes, buffers) for table in root.tables(2, "subgraph")]
    if not subgraphs:
        raise InvalidModelError("it has no subgraph.")
    signatures = {table.text(2, "key"): _signature(table, subgraphs) for table in root.tables(7, "signature")}
    return Model(root.text(3, "description"), subgraphs, signatures)


def _checked(index: int, items: Sequence[object], owner: Table, what: str) -> int:
    if index not in range(len(items)):
        raise InvalidModelError(f"{owner.label} names {what} {index}, but there are {len(items)}.")
    return index


def _pick(index: int, items: Sequence[_Item], owner: Table, what: str) -> _Item:
    return items[_checked(index, items, owner, what)]


def _operator_code(table: Table) -> tuple[str, bool]:
    """Codes outgrew their first field, and files fill either one, so the larger counts."""
    code = max(table.scalar(0, "b"), table.scalar(3, "i"))
    name = schema.OPERATORS[code] if code in range(len(schema.OPERATORS)) else f"number {code}"
    return (table.text(1, "custom code"), True) if name == "CUSTOM" else (name, False)


def _buffer(table: Table) -> Array | None:
    offset, size = table.scalar(1, "Q"), table.scalar(2, "Q")
    # Models above 2 GiB keep their weights after the FlatBuffer. An offset of 1 is the converter's placeholder.
    data = table.data.array("B", offset, size, table.label) if offset > 1 else table.array(0, "B", "data")
    return data if len(data) else None


def _subgraph(table: Table, codes: Sequence[tuple[str, bool]], buffers: Sequence[Array | None]) -> Subgraph:
    tables = table.tables(0, "tensor")
    tensors = [_tensor(item, tables, buffers) for item in tables]
    inputs, outputs = (_tensor_indices(table, slot, name, tensors) for slot, name in ((1, "inputs"), (2, "outputs")))
    operators = [_operator(item, codes, tensors) for item in table.tables(3, "operator")]
    return Subgraph(table.text(4, "name"), tensors, inputs, outputs, operators)


def _tensor_indices(table: Table, slot: int, name: str, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(_checked(index, tensors, table, "tensor") for index in table.integers(slot, name))


def _tensor(table: Table, siblings: Sequence[Table] | None, buffers: Sequence[Array | None]) -> Tensor:
    """Without `siblings`, the tensor is read as plain numbers."""
    name, shape = table.text(3, "name"), table.integers(0, "shape")
    if len(shape) > _MAX_AXES or min(shape, default=0) < -1 or math.prod(abs(n) for n in shape if n) >= 1 << 58:
        raise InvalidModelError(f"{table.label} has the impossible shape {list(shape[:16])}.")
    if table.scalar(10, "I"):
        raise UnsupportedError(
            f"tensor {quoted(name)} keeps its data in another file.\nConvert the model with its weights inside."
        )
    sizes = table.integers(7, "shape signature") or (shape if -1 in shape else ())
    signature = tuple(None if size < 0 else size for size in sizes) if sizes and len(sizes) == len(shape) else None
    shape = tuple(map(abs, shape))
    element = _pick(table.scalar(1, "b"), schema.ELEMENT_TYPES, table, "element type")
    buffer = table.scalar(2, "I")
    raw = _pick(buffer, buffers, table, "buffer") if buffer else None
    parameters, quantization = table.table(4, "quantization"), None
    if parameters and siblings and element.dtype is not None and element.dtype.kind in "iu":
        quantization = _quantization(parameters, shape, siblings, buffers)
        if quantization and quantization.block and raw is None and parameters.scalar(4, "B") == _MULTI_AXIS:
            raise UnsupportedError(
                f"tensor {quoted(name)} has multi-axis quantization, but is no constant.\n"
                "Quantize activations by tensor or by channel."
            )
    sparsity = _sparsity(sparse) if (sparse := table.table(6, "sparsity")) else None
    return Tensor(name, element, shape, signature, table.scalar(5, "?"), quantization, raw, sparsity)


def _quantization(
    table: Table, shape: tuple[int, ...], siblings: Sequence[Table], buffers: Sequence[Array | None]
) -> Quantization | None:
    kind, details = table.scalar(4, "B"), table.table(5, "details")
    if kind == _BLOCKWISE and details:
        block = details.integers(3, "block shape") or (*[1] * (len(shape) - 1), details.scalar(2, "i"))
        return _blockwise(details, block, shape, siblings, buffers)
    if kind == _MULTI_AXIS and details:
        return _multi_axis(details, shape, siblings, buffers)
    if kind > _BLOCKWISE:
        raise UnsupportedError(
            f"{table.label} is of kind {kind}.\nQuantize the model by tensor, by channel or in blocks."
        )
    scale, zero_point = table.array(2, "f", "scales"), table.array(3, "q", "zero points")
    table.data.spend(len(scale) // 8)
    if not scale.any():
        return None
    if not (np.isfinite(scale) & (scale >= 0)).all() or len(zero_point) not in (0, 1, len(scale)):
        raise InvalidModelError(f"{table.label} has a negative or infinite scale, or zero points that do not match.")
    zero_point = np.broadcast_to(zero_point if len(zero_point) else 0, scale.shape)
    if len(scale) == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    axis = 0 if len(shape) == 1 else table.scalar(6, "i")  # Old converters give a bias its filter's axis.
    if axis not in range(len(shape)) or shape[axis] != len(scale):
        raise InvalidModelError(f"{table.label} has {len(scale)} scales for axis {axis} of shape {list(shape)}.")
    return Quantization(scale, zero_point, axis)


def _multi_axis(
    table: Table, shape: tuple[int, ...], siblings: Sequence[Table], buffers: Sequence[Array | None]
) -> Quantization:
    """A scale for each combination of indices along some axes: a block that spans all the other axes."""
    axes = table.integers(3, "quantized axes")
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(range(len(shape))):
        raise InvalidModelError(f"{table.label} name the axes {list(axes[:16])} for the shape {list(shape)}.")
    # The schema says neither along which axis such blocks lie, nor in which order the scales of unsorted axes are.
    if (size := table.scalar(2, "i")) or list(axes) != sorted(axes):
        form = f"blocks of {size}" if size else f"the unsorted axes {list(axes)}"
        raise UnsupportedError(
            f"{table.label} ask for multi-axis quantization with {form}, which refrt does not read.\n"
            "Quantize the model by tensor, by channel or blockwise."
        )
    block = tuple(1 if axis in axes else max(size, 1) for axis, size in enumerate(shape))
    found = _blockwise(table, block, shape, siblings, buffers)
    if len(axes) > 1:
        return found
    along = tuple(slice(None) if axis in axes else 0 for axis in range(len(shape)))
    return Quantization(found.scale[along], found.zero_point[along], axes[0])


def _blockwise(
    table: Table,
    block: Sequence[int],
    shape: tuple[int, ...],
    siblings: Sequence[Table],
    buffers: Sequence[Array | None],
) -> Quantization:
    """The scales and zero points are tensors of their own. They are spread so that only the last axis has blocks."""
    if len(block) != len(shape) or min(block) < 1:
        raise InvalidModelError(f"{table.label} give blocks of {list(block[:16])} for the shape {list(shape)}.")
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]

    def spread(index: int) -> Array:
        values = _tensor(_pick(index, siblings, table, "tensor"), None, buffers).content()
        if values is None or values.size != math.prod(counts) or values.dtype.kind in "Oc":
            raise InvalidModelError(f"{table.label} need a constant with {math.prod(counts)} numbers.")
        values = values.reshape(counts)
        for axis, step in enumerate(block[:-1]):
            table.data.spend(values.size * step // 8)
            values = values.repeat(step, axis).take(range(shape[axis]), axis) if step > 1 else values
        return values

    scale, zero_points = spread(table.scalar(0, "i")).astype(np.float32), table.scalar(1, "i")
    zero_point = spread(zero_points) if zero_points >= 0 else np.zeros(scale.shape, np.int8)
    return Quantization(scale, zero_point, len(shape) - 1, block[-1])


def _sparsity(table: Table) -> weights.Sparsity:
    def indices(level: Table, slot: int) -> Array:
        kind = _pick(level.scalar(slot, "B") - 1, "iHB", level, "index type")
        holder = level.table(slot + 1, "indices")
        return holder.array(0, kind, "values") if holder else np.zeros(0, np.int32)

    levels = [
        weights.Level(level.scalar(1, "i"), *((indices(level, 2), indices(level, 4)) if level.scalar(0, "b") else ()))
        for level in table.tables(2, "sparse level")
    ]
    return weights.Sparsity(table.integers(0, "traversal order"), table.integers(1, "block map"), levels)


def _operator(table: Table, codes: Sequence[tuple[str, bool]], tensors: Sequence[Tensor]) -> Operator:
    name, is_custom = _pick(table.scalar(0, "I"), codes, table, "operator code")
    inputs = tuple(None if i == -1 else _checked(i, tensors, table, "tensor") for i in table.integers(1, "inputs"))
    outputs = _tensor_indices(table, 2, "outputs", tensors)
    intermediates = _tensor_indices(table, 8, "intermediates", tensors)
    custom_options = table.blob(5, "custom options")
    if (offset := table.scalar(9, "Q")) > 1:
        custom_options = table.data.array("B", offset, table.scalar(10, "Q"), table.label).tobytes()
        table.data.spend(len(custom_options))
    return Operator(name, is_custom, inputs, outputs, intermediates, _options(table, name), custom_options)


def _options(operator: Table, name: str) -> SimpleNamespace:
    """Options that are absent, or of another operator's type, leave every field at its default."""
    tag, fields = schema.OPTIONS.get(name, (0, []))
    tag_slot, tag = (11, tag - schema.SECOND_UNION) if tag > schema.SECOND_UNION else (3, tag)
    table = operator.table(tag_slot + 1, "options") if tag and operator.scalar(tag_slot, "B") == tag else None
    options = {}
    for slot, field in enumerate(fields):
        key, _, kind = field.partition(":")
        if key != "_":
            options[key] = _option(table, slot, key, *kind.split("="))
    return SimpleNamespace(**options)


def _option(table: Table | None, slot: int, key: str, kind: str, default: str = "0") -> Any:
    if names := schema.ENUMS.get(key):
        return _pick(table.scalar(slot, "b"), names, table, key) if table else names[0]
    if kind == "s":
        return table.text(slot, key) if table else ""
    if kind.startswith("["):
        return table.array(slot, kind[1], key) if table else np.zeros(0, kind[1])
    return table.scalar(slot, kind, int(default)) if table else int(default)


def _signature(table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
    index = _checked(table.scalar(4, "I"), subgraphs, table, "subgraph")

    def entries(slot: int, name: str) -> list[tuple[str, int]]:
        return [
            (entry.text(0, "name"), _checked(entry.scalar(1, "I"), subgraphs[index].tensors, entry, "tensor"))
            for entry in table.tables(slot, name)
        ]

    return Signature(index, entries(0, "signature input"), entries(1, "signature output"))
