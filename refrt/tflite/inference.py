"""Finds what a node gives before the graph runs: the types and shapes of its outputs and, for constants, their values.

onnx's inference runs in this process, unlike in `refrt.model.native`. It never sees a node from a file: the lowering
writes each one, with the inputs and attributes that its schema asks for, and a file only chooses the numbers in it.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refrt import limits
from refrt.errors import InvalidModelError, RefrtError
from refrt.model import wire
from refrt.ops.kernel import Kernel
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

OPSET = 21
IR_VERSION = 10
MAX_LIST_LENGTH = 64
"""A constant of up to this many elements may be a list of sizes or axes."""

Shape: TypeAlias = tuple[int | None, ...]
TensorType: TypeAlias = tuple[DType, Shape | None]

_NEVER_FOLDED = frozenset({"DequantizeLinear", "RandomNormalLike", "RandomUniformLike"})
_REARRANGING = frozenset({"Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Facts:
    """What is known of a value before the graph runs."""

    def __init__(self, dtype: DType, shape: Shape | None, constant: Array | None) -> None:
        self.dtype, self.constant = dtype, constant
        self.known_shape = shape
        """None when even the rank is unknown."""


_Inputs: TypeAlias = Sequence[Facts | None]


def infer_types(op_type: str, count: int, inputs: _Inputs, attributes: dict[str, Any]) -> list[TensorType]:
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(count)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    types = {name: helper.make_tensor_type_proto(dtypes.to_code(x.dtype), x.known_shape) for name, x in given.items()}
    lists = {
        name: numpy_helper.from_array(x.constant)
        for name, x in given.items()
        if x.constant is not None and x.constant.size <= MAX_LIST_LENGTH and x.dtype.kind in "if"
    }
    node = helper.make_node(op_type, names, results, **attributes)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            _schema(op_type), node, types, lists, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        operands = ", ".join(f"{x.dtype}{list(x.known_shape or ())}" for x in list(given.values())[:4])
        reason = str(error).rpartition("Error]")[2].strip().partition("\n")[0][:200]
        raise InvalidModelError(f"its operands do not fit {op_type}({operands}): {reason}") from error
    return [_tensor_type(found[name].tensor_type) for name in results]


@functools.cache
def _schema(op_type: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, OPSET)


def _tensor_type(proto: onnx.TypeProto.Tensor) -> TensorType:
    shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in proto.shape.dim)
    if any(size is not None and size < 0 for size in shape):
        raise InvalidModelError(f"its result would have the shape {list(shape)}.")
    return dtypes.from_code(proto.elem_type), shape if proto.HasField("shape") else None


class Folder:
    """Computes small values, on which shapes may hang, and rearranges weights.

    Other work on weights is left to a session's passes, so that a converted file holds them as compactly as the source.
    """

    def __init__(self) -> None:
        self.folds_weights = False
        """Set while values are needed whatever their size."""
        self._room = limits.MAX_FOLDED_TOTAL_BYTES

    def fold(self, op_type: str, count: int, inputs: _Inputs, attributes: dict[str, Any]) -> Sequence[Array] | None:
        """The node's outputs, or None if it is to stay in the graph."""
        if op_type in _NEVER_FOLDED or any(x is not None and x.constant is None for x in inputs):
            return None
        arrays = [None if x is None else x.constant for x in inputs]
        read = [array for array in arrays if array is not None]
        size = sum(array.nbytes for array in read)
        allowance = wire.LARGE
        if self.folds_weights or op_type in _REARRANGING:
            allowance += 8 * size + limits.MAX_FOLDED_BYTES  # A cast widens an element to at most 8 bytes.
        if size > allowance or self._room < 0:
            return None
        try:
            with np.errstate(all="ignore"), limits.tensor_size_cap(allowance):
                results: Sequence[Array] = Kernel("", op_type, OPSET, attributes, count)(*arrays)
        except (RefrtError, ValueError, IndexError):  # If the node ever runs, it reports the failure.
            return None
        self._room -= sum(y.nbytes for y in results if not any(np.may_share_memory(x, y) for x in read))
        return results
