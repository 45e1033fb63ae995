"""Sequences of tensors, and optionals, as `OrtValue`s. A kernel can read them, but has no slot to output one."""

from typing import Any

import onnx_ir as ir

from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt_capi.abi.handles import SlotError
from refrt_capi.abi.slots import slot
from refrt_capi.api import types, values
from refrt_capi.api.allocators import require_host_allocator
from refrt_capi.api.values import AnyValue, Value


class SequenceValue(AnyValue):
    onnx_type = types.SEQUENCE

    def __init__(self, tensors: TensorSequence, dtype: DType) -> None:
        self.tensors, self._dtype = tensors, dtype

    def type_info(self) -> types.TypeInfo:
        return types.TypeInfo(ir.SequenceType(values.tensor_type(self._dtype)), None)


class EmptyOptional(AnyValue):
    """An optional that holds something is passed as that thing."""

    onnx_type, has_value = types.UNKNOWN, False


def content_dtype(kind: Any) -> DType | None:
    """That of the tensors in a value of this type. It is None for one that holds maps or nested sequences."""
    for container in (ir.OptionalType, ir.SequenceType):
        kind = kind.elem_type if isinstance(kind, container) else kind
    return dtypes.from_code(kind.dtype) if isinstance(kind, ir.TensorType) else None


@slot
def GetValueCount(sequence: SequenceValue) -> int:
    return len(sequence.tensors)


@slot
def GetValue(sequence: SequenceValue, position: int, allocator: int) -> Value:
    if not 0 <= position < len(sequence.tensors):
        raise SlotError(f"got the index {position} for a sequence of {len(sequence.tensors)}")
    require_host_allocator(allocator)
    return values.from_array(sequence.tensors[position].copy()).give()
