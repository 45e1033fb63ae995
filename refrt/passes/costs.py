"""Bounds the work of computing a node from its constant inputs, before it is done.

Work is counted in steps, not in seconds, so that a model folds alike on every machine. A step is one byte read or
written, or one multiplication.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from refrt.ops.registry import Operator, is_builtin
from refrt.values import dtypes

READS_ONLY_THE_SHAPE = ("Shape", "Size")
_BROADCAST_EACH_INPUT = ("Max", "Mean", "Min", "Sum")
# The standard operators that may take more steps than they read and write, and have no formula of their own below.
_QUADRATIC = frozenset(
    {"AveragePool", "Col2Im", "GridSample", "LpPool", "LRN", "MaxPool", "MaxRoiPool", "NonMaxSuppression", "RoiAlign"}
    | {"CausalConvWithState", "ConvInteger", "ConvTranspose", "DeformConv", "QLinearConv"}
    | {"Det", "GroupedMatMul", "MatMulInteger", "QLinearMatMul"}
    | {"Attention", "GRU", "LinearAttention", "LSTM", "RNN"}
    | {"DFT", "STFT", "TfIdfVectorizer"}
)
# What those and Resize may fill on the way, however small their results. Attributes alone decide it.
_SCRATCH_BYTES = 32 << 20


class Cost(NamedTuple):
    """The steps that a node takes whatever it gives, and those for each byte of its results."""

    fixed: int
    per_result_byte: int = 1


def cost_of(node: ir.Node, operator: Operator) -> Cost:
    """The node must have passed its schema's checks. A user's own operator counts as linear."""
    inputs = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    read = sum(map(_steps_to_read, inputs))
    if not is_builtin(operator):
        return Cost(read)
    if node.op_type in READS_ONLY_THE_SHAPE:
        return Cost(0)
    has_strings = any(
        value is not None and value.dtype == ir.DataType.STRING for value in (*node.inputs, *node.outputs)
    )
    if node.domain or node.op_type in _QUADRATIC or has_strings:
        window = math.prod(node.attributes.get_ints("kernel_shape", ()))
        return Cost(_SCRATCH_BYTES + read * read, max(read, window, 1))
    if node.op_type in ("Resize", "Upsample"):
        return Cost(_SCRATCH_BYTES + read)
    if node.op_type == "Einsum":
        return Cost(read + math.prod(map(_element_count, inputs)))
    if node.op_type in ("Conv", "Gemm", "MatMul"):
        return Cost(read, math.ceil(_terms_in_each_sum(node, inputs) / _itemsize(inputs[0])) + 1)
    return Cost(read, len(inputs) if node.op_type in _BROADCAST_EACH_INPUT else 1)


def size_in_memory(tensor: ir.TensorProtocol) -> int:
    """In bytes. A narrow type takes a whole byte there, and a string its text besides a pointer."""
    text = tensor.nbytes if isinstance(tensor, ir.StringTensor) else 0
    return math.prod(tensor.shape.numpy()) * _itemsize(tensor) + text


def _terms_in_each_sum(node: ir.Node, inputs: list[ir.TensorProtocol]) -> int:
    if node.op_type == "Conv":
        return math.prod(inputs[1].shape.numpy()[1:])
    shape = inputs[0].shape.numpy()
    return math.prod(shape[:1] if node.attributes.get_int("transA") else shape[-1:])


def _steps_to_read(tensor: ir.TensorProtocol) -> int:
    return size_in_memory(tensor) or _element_count(tensor)


def _element_count(tensor: ir.TensorProtocol) -> int:
    """An axis of size 0 counts as 1, because a kernel may still loop over the other axes."""
    return math.prod(max(size, 1) for size in tensor.shape.numpy())


def _itemsize(tensor: ir.TensorProtocol) -> int:
    return dtypes.from_code(tensor.dtype).itemsize
