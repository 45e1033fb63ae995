"""What rounding may do to a run: the steps that compute a graph in float64, with and without random disturbance.

A sound kernel gives nearly the exact result for nearly its inputs. So a disturbed step moves a node's first input and
its outputs by a few units of the precision that the model gives them. The graph then amplifies that just as it
amplifies rounding, through cancellation, thresholds and quantization alike.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.comparison import widened

# The relative size of a disturbance. Narrow types compute in float32 and round once, so they get one step, not 32.
_AMPLITUDES = {dtypes.FLOAT64: 2.0**-42, dtypes.FLOAT32: 2.0**-18, dtypes.FLOAT16: 2.0**-10, dtypes.BFLOAT16: 2.0**-7}
_EIGHT_BITS = 2.0**-7
_FIXED_POINT = 2.0**-12
_NEAR_TIE = 1 / 16
_MAX_SHAPE_LENGTH = 8
_QUANTIZED = frozenset(map(np.dtype, ("int8", "uint8", "int16")))
_limits: Callable[[DType], Any] = ml_dtypes.finfo


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVERS = _names(
    """Abs Cast CastLike CenterCropPad Compress Concat ConcatFromSequence ConstantOfShape DepthToSpace Expand EyeLike
    Flatten Gather GatherElements GatherND Identity MaxUnpool Neg OneHot Optional OptionalGetElement Pad Reshape
    ReverseSequence SequenceAt Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where"""
)
# Exact, but for the sign of a zero.
_SELECTORS = _names(
    """Ceil Clip Floor GlobalMaxPool Hardmax Max MaxPool Min Mod ReduceMax ReduceMin Relu Round Sign ThresholdedRelu
    TopK Unique"""
)
# IEEE 754 leaves these no choice when the result can be represented.
_BASIC = _names("Add Div Mul Range Reciprocal Sqrt Sub")
# Usually approximated to an absolute error, so that their tails have few correct digits.
_SATURATING = _names(
    """BiasGelu Celu Cos Elu Erf FastGelu GRU Gelu HardSigmoid HardSwish LSTM Log LogSoftmax Mish QuickGelu RNN
    ReduceLogSum ReduceLogSumExp Selu Sigmoid Sin Softplus Swish Tanh"""
)
# Computed through transforms, which spread the rounding of large elements over the small ones.
_MIXING = _names("Conv ConvTranspose DFT FusedConv GridSample Resize STFT")
_PRODUCTS = _names("Conv ConvTranspose Gemm MatMul")


@dataclass(frozen=True)
class Precision:
    """What a literal run of the model has shown."""

    types: Mapping[ir.Value, DType]
    """The element type of each tensor that it read or wrote."""
    varying: set[ir.Value]
    """The values that depend on the content of a feed."""
    coarse: bool
    """Whether kernels may differ by a step of quantization, as TFLite's do."""


def tensor_types(node: ir.Node, inputs: list[Value], results: list[Value]) -> dict[ir.Value, DType]:
    """One step's part of `Precision.types`."""
    pairs = zip((*node.inputs, *node.outputs), (*inputs, *results), strict=True)
    return {value: array.dtype for value, array in pairs if value is not None and isinstance(array, np.ndarray)}


class ExactStep:
    """Computes in float64, except where the model's own precision is part of the meaning."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision

    def __call__(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = self._compute(node, compute, inputs)
        if node.op_type == "CastLike" or self._computes_sizes(node, results):
            return [results[0].astype(self._precision.types.get(node.outputs[0], results[0].dtype))]
        return results

    def _compute(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        if node.op_type == "BitCast":
            source, target = (self._precision.types[v] for v in (node.inputs[0], node.outputs[0]) if v is not None)
            return [inputs[0].astype(source).view(target)] if source in dtypes.FLOATS else compute(*inputs)
        return compute(*inputs)

    def _computes_sizes(self, node: ir.Node, results: list[Value]) -> bool:
        """Float arithmetic on shapes must come out as written, since it decides other shapes."""
        fixed = node.op_type in _BASIC and node.outputs[0] not in self._precision.varying
        return fixed and results[0].size <= _MAX_SHAPE_LENGTH


class NoisyStep(ExactStep):
    def __init__(self, precision: Precision, lane: int) -> None:
        super().__init__(precision)
        self._random = np.random.default_rng(lane)
        # In every other lane, values overflow and vanish as in the model's types, and zeros change their sign.
        self._harsh = lane % 2 == 1

    def _compute(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        name, types = node.op_type, self._precision.types
        if name == "BitCast" or graphs.subgraphs(node):
            return super()._compute(node, compute, inputs)
        exact = name in _MOVERS or name in _SELECTORS
        results = compute(*(inputs if exact or name in _BASIC else self._disturbed_inputs(node, inputs)))
        if self._computes_sizes(node, results):
            return results
        for position, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
            if _is_inexact(result) and name not in _MOVERS:
                dtype = types.get(value, dtypes.FLOAT32)
                moved = result if exact else self._rounded(node, inputs, result, _real_type(dtype))
                results[position] = _at_the_limits(moved, dtype) if self._harsh else moved
            elif self._precision.coarse and _is_requantized(node, inputs, result):
                results[position] = self._off_by_a_step(result)
        return results

    def _disturbed_inputs(self, node: ir.Node, inputs: list[Value]) -> list[Value]:
        name, types = node.op_type, self._precision.types
        if name.startswith("QLinear") or name == "QGemm":
            return [self._jittered(x, _FIXED_POINT) if _is_inexact(x) else x for x in inputs]
        rounds = "Quantize" in name or any(
            _real_type(types.get(v, dtypes.FLOAT32)) in _AMPLITUDES for v in node.outputs
        )
        if not (rounds and inputs and _is_inexact(inputs[0]) and node.inputs[0] is not None):
            return inputs
        amplitude = _AMPLITUDES.get(_real_type(types.get(node.inputs[0], dtypes.FLOAT32)), 0.0)
        first = self._jittered(inputs[0], amplitude)
        if name == "QuantizeLinear" and inputs[1].size:
            first = first + _NEAR_TIE * np.abs(widened(inputs[1])).min() * self._draw(first.shape)
        elif first.size and self._may_quantize(node):
            first = first + _EIGHT_BITS * _typical(first) * self._draw(first.shape)
        return [np.asarray(first), *inputs[1:]]

    def _may_quantize(self, node: ir.Node) -> bool:
        """Whether a product is free to round its activations to eight bits."""
        if "accuracy_level" in node.attributes:
            return bool(node.attributes["accuracy_level"].value)
        weights = node.inputs[1] if self._precision.coarse and node.op_type in _PRODUCTS else None
        source = None if weights is None else weights.producer()
        return source is not None and source.op_type == "DequantizeLinear"

    def _rounded(self, node: ir.Node, inputs: list[Value], result: Array, dtype: DType) -> Array:
        name, amplitude, y = node.op_type, _AMPLITUDES.get(dtype), widened(result)
        if amplitude is None or not y.size:
            return result
        terms = getattr(inputs[0], "size", 1) / y.size if inputs else 1
        size = np.asarray(np.abs(y))
        if name in _SATURATING:
            size += 1 if dtype.itemsize > 2 else 2**-8
        elif name in _MIXING:
            size += _typical(y)
        # The error of a plain sum grows with the root of its length.
        growth = max(1.0, math.sqrt(terms) / 16) if dtype.itemsize > 2 else 1.0
        size *= amplitude * growth
        np.add(size, float(_limits(dtype).smallest_subnormal), out=size, where=y != 0)
        size *= self._draw(y.shape)
        settled = ~np.isfinite(y)
        if name in _BASIC and y.dtype.kind == "f" and dtype != dtypes.FLOAT64:
            settled |= y.astype(dtype).astype(np.float64) == y
        return np.where(settled, y, y + size)

    def _jittered(self, x: Array, amplitude: float) -> Array:
        return np.asarray(widened(x) * (1 + amplitude * self._draw(x.shape))) if amplitude else x

    def _off_by_a_step(self, x: Array) -> Array:
        limits = np.iinfo(x.dtype)
        step = np.rint(0.75 * self._draw(x.shape) + 0.25 * self._draw(()))  # Kernels may also lean one way.
        return np.asarray(np.clip(x + step, limits.min, limits.max)).astype(x.dtype)

    def _draw(self, shape: tuple[int, ...]) -> Array:
        """Uniform in [-1, 1]."""
        return np.asarray(self._random.uniform(-1, 1, shape))


def _is_inexact(value: Value) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype in _AMPLITUDES or value.dtype.kind == "c")


def _is_requantized(node: ir.Node, inputs: list[Value], result: Value) -> bool:
    if not isinstance(result, np.ndarray) or result.dtype not in _QUANTIZED:
        return False
    return node.op_type.startswith("Q") or (node.op_type == "Cast" and inputs[0].itemsize > result.itemsize)


@functools.cache
def _real_type(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype


def _typical(x: Array) -> float:
    """The mean magnitude of the finite elements."""
    return float(np.abs(x[np.isfinite(x)]).sum() / x.size)


def _at_the_limits(y: Array, dtype: DType) -> Array:
    if dtype not in _AMPLITUDES:
        return y
    info, y = _limits(dtype), widened(y)
    smallest = float(info.smallest_subnormal if dtype == dtypes.FLOAT16 else info.smallest_normal)
    size = np.abs(y)
    return np.where(size > float(info.max), y * np.inf, np.where(size < smallest, -0.0 * y, y))
