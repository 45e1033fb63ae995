"""Evaluates nodes on a few integers while tracing, so that shape arithmetic leaves no work for a run."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.assembly import from_sizes, sizes_in
from refrt.compiler.ir.sizes import Dim, Dims, brief, larger, pinned, smaller
from refrt.compiler.ir.tensors import Tensor
from refrt.model import graphs
from refrt.ops.checks import as_list, normalize_axis
from refrt.ops.kernel import Kernel
from refrt.values import dtypes
from refrt.values.arrays import Array

TYPES = frozenset({dtypes.INT64, dtypes.INT32, dtypes.BOOL})
MAX_ELEMENTS = 64


def _divide(a: Dim, b: Dim) -> Dim:
    """Toward zero."""
    quotient = (-a if a < 0 else a) // (-b if b < 0 else b)
    return -quotient if (a < 0) != (b < 0) else quotient


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Abs": lambda a: -a if a < 0 else a,
    "Max": lambda *values: functools.reduce(larger, values),
    "Min": lambda *values: functools.reduce(smaller, values),
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
    "Where": lambda condition, yes, no: yes if condition else no,
}
# Operators that only pick elements of their first input (Concat: of all of them).
_PICKING = frozenset({"Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Split", "Transpose"})
_OPERATORS = frozenset({*_ELEMENTWISE, *_PICKING, "Cast", "Mod", "ReduceProd"})


def bounds_a_range(node: ir.Node | None) -> bool:
    """Whether it casts an integer to float32 for Ranges alone, as for a grid of coordinates. It stays a size then."""
    if node is None or node.op_type != "Cast" or node.outputs[0].is_graph_output():
        return False
    types = graphs.dtype_of(node.inputs[0]), graphs.dtype_of(node.outputs[0])
    return types == (dtypes.INT64, dtypes.FLOAT32) and all(r.op_type == "Range" for r in node.outputs[0].consumers())


def covers(node: ir.Node) -> bool:
    if bounds_a_range(node):
        return True
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    return not node.domain and node.op_type in _OPERATORS and all(graphs.dtype_of(value) in TYPES for value in values)


def evaluate(node: ir.Node, kernel: Kernel, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    elements = [None if tensor is None else sizes_in(tensor) for tensor in inputs]
    dtype = graphs.dtype_of(node.outputs[0])
    assert dtype is not None
    if node.op_type in _PICKING:
        results = _pick(node, kernel, inputs, elements)
    elif node.op_type == "ReduceProd":
        results = [_each(functools.partial(_wrapped, dtype), _multiplied(kernel, *elements))]
    else:
        results = [_each(_function(node, kernel, dtype), *elements)]
    return [from_sizes(result, dtype) for result in results]


def reduced_axes(axes: Dims | None, rank: int, noop_with_empty_axes: int) -> tuple[int, ...]:
    """What a Reduce operator ranges over. An axis that is named twice counts once, and a scalar may name 0 or -1."""
    named = {normalize_axis(pinned(axis), rank or 1) for axis in axes or ()}
    return tuple(axis for axis in range(rank) if axis in named or not (named or noop_with_empty_axes))


def _multiplied(kernel: Kernel, sizes: Any, axes: Array | None = None) -> object:
    attributes = kernel.attributes
    named = attributes.get("axes") if axes is None else list(as_list("axes", axes))
    chosen = reduced_axes(named, sizes.ndim, attributes.get("noop_with_empty_axes", 0))
    return sizes.prod(chosen, keepdims=bool(attributes["keepdims"]))


def _function(node: ir.Node, kernel: Kernel, dtype: dtypes.DType) -> Callable[..., Any]:
    if node.op_type == "Cast":
        return bool if dtype == dtypes.BOOL else functools.partial(_wrapped, dtype)
    if node.op_type == "Mod":
        return (lambda a, b: a - _divide(a, b) * b) if kernel.attributes["fmod"] else operator.mod
    function = _ELEMENTWISE[node.op_type]
    return function if dtype == dtypes.BOOL else lambda *values: _wrapped(dtype, function(*values))


def _wrapped(dtype: dtypes.DType, value: Dim) -> Dim:
    """What the value becomes in a signed integer of that type. A float is left to the Range that reads it."""
    if dtype.kind == "f":
        return value
    half = 1 << (8 * dtype.itemsize - 1)
    value = brief(value)
    return value + 0 if -half <= value < half else (pinned(value) + half) % (2 * half) - half


def _each(function: Callable[..., Any], *operands: Any) -> Array:
    """`function` of the elements of object arrays that broadcast, as an object array."""
    result = np.frompyfunc(function, len(operands), 1)(*operands)
    if isinstance(result, np.ndarray):
        return result
    array = np.empty((), object)
    array[()] = result
    return array


def _pick(
    node: ir.Node, kernel: Kernel, inputs: Sequence[Tensor | None], elements: Sequence[Array | None]
) -> list[Array]:
    """The reference kernel picks among the elements' numbers, which then stand for the elements again."""
    table: list[Dim] = []
    arguments: list[Array | None] = []
    for position, (tensor, content) in enumerate(zip(inputs, elements, strict=True)):
        if tensor is None or content is None:
            arguments.append(None)
        elif position == 0 or node.op_type == "Concat":
            arguments.append(np.arange(len(table), len(table) + content.size).reshape(content.shape))
            table += content.flat
        else:
            arguments.append(np.array([pinned(size) for size in content.flat], tensor.dtype).reshape(content.shape))
    pool = np.empty(len(table), object)
    pool[:] = table
    return [pool[numbers.reshape(-1)].reshape(numbers.shape) for numbers in kernel(*arguments)]
