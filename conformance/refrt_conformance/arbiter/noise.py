"""A float64 run in which each node is disturbed at random, as its error model says that rounding may disturb it.

The graph then amplifies that just as it amplifies rounding, through cancellation, thresholds and quantization alike.
"""

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.bounds import arithmetic_of
from refrt_conformance.arbiter.error_models import Call, Exact, Quantizing, Requantizing, is_inexact, typical
from refrt_conformance.arbiter.error_table import error_model
from refrt_conformance.arbiter.literal import BASIC_OPERATORS, LiteralRun
from refrt_conformance.arbiter.precision import Standard, limits, rounds, unit
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.comparison import widened

_SHARE = 1 / 6
"""Of its bound, by which a node is disturbed. A bound is for the worst element, and the envelope adds a margin."""
_FUSED_UNITS = 4
"""What any node gets besides, since a fusion may compute it in another way."""
_COMMON = 1 / 4
"""The part of a disturbance that all elements share, as the errors of an approximation or of equal sums do."""
_NEAR_TIE = 1 / 16
"""Of a step. A fused quantized kernel rounds its bias and its factor, which moves its ties."""
_GENTLE = 1 / 256
"""Of that. Moving many ties averages the rounding of levels out, which takes all such runs to one side of the exact
one. A backend that moves only a few ties stays beside the exact run, so some lanes must too."""
_EIGHT_BITS = 2.0**-7
_QUANTIZED = frozenset(map(np.dtype, ("int8", "uint8", "int16")))
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_UNSIGNED_ZEROS = frozenset(
    {"Ceil", "Clip", "Floor", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign"}
)


class NoisyStep:
    """The step of one lane. Lanes come in pairs with opposite draws, so that one of two crosses any near threshold."""

    def __init__(self, run: LiteralRun, standard: Standard, lane: int, gentle: bool = False) -> None:
        self._near_tie = _NEAR_TIE * (_GENTLE if gentle else 1)
        self._run, self._standard = run, standard
        self._random, self._sign = np.random.default_rng(lane // 2), -1 if lane % 2 else 1
        # In every other pair, values overflow and vanish as in the model's types, and zeros change their sign.
        self._harsh = lane // 2 % 2 == 1

    def __call__(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        run, model = self._run, error_model(node)
        if node.op_type == "BitCast" or (graphs.subgraphs(node) and isinstance(model, Exact)):
            return run.exactly(node, compute, inputs)
        types = [run.types.get(value) if value is not None else None for value in node.inputs]
        # A device must keep a weight beyond its range finite, or a mask of -3e38 would turn into NaN.
        inputs = [self._standard.stored(x, dtype, saturate=True) for x, dtype in zip(inputs, types, strict=True)]
        if isinstance(model, Exact):
            results = compute(*inputs)
            if self._harsh and node.op_type in _UNSIGNED_ZEROS and is_inexact(results[0]):
                results[0] = _at_the_limits(results[0], self._type_of(node.outputs[0]))
            return results
        kernel = run.program.kernel(node, True)
        known = [dtype for dtype in (*types, *map(run.types.get, node.outputs)) if dtype is not None]
        call = Call(kernel, inputs, arithmetic_of(node, kernel.attributes, known, self._standard))
        results = run.exactly(node, compute, self._disturbed(node, call))
        if run.computes_sizes(node, results):
            return results
        for position, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
            if is_inexact(result) and result.size:
                moved = self._rounded(node, call, widened(result), self._type_of(value))
                results[position] = _at_the_limits(moved, self._type_of(value)) if self._harsh else moved
            elif self._standard.coarse and _is_requantized(node, inputs, result):
                results[position] = self._off_by_a_step(result)
        return results

    def _type_of(self, value: ir.Value) -> DType:
        dtype = self._run.types.get(value, dtypes.FLOAT32)
        return self._standard.stored_as(dtype) if rounds(dtype) else dtypes.FLOAT32

    def _disturbed(self, node: ir.Node, call: Call) -> list[Value]:
        model = error_model(node)
        # A tie must fall both ways, so a quantizer takes all of its error.
        share = 1.0 if isinstance(model, Quantizing | Requantizing) or "accuracy_level" in node.attributes else 1 / 2
        inputs = model.disturbed(call, lambda shape: share * self._draw(shape))
        if not (inputs and is_inexact(inputs[0]) and inputs[0].size):
            return inputs
        x = widened(inputs[0])
        if node.op_type == "QuantizeLinear" and _is_fusable(node) and inputs[1].size:
            inputs[0] = np.asarray(x + self._near_tie * np.abs(widened(inputs[1])).min() * self._draw(x.shape))
        elif self._standard.coarse and _has_quantized_weights(node):
            inputs[0] = np.asarray(x + _EIGHT_BITS * typical(x) * self._draw(x.shape))
        return inputs

    def _rounded(self, node: ir.Node, call: Call, y: Array, dtype: DType) -> Array:
        size = np.asarray(np.abs(y))
        size *= max(call.arithmetic.error(_FUSED_UNITS) / (1 + call.arithmetic.is_narrow), 1.5 * unit(dtype))
        size += _SHARE * error_model(node).slack(call, y)
        np.add(size, float(limits(dtype).smallest_subnormal), out=size, where=y != 0)
        settled = ~np.isfinite(size)
        if (node.op_type in BASIC_OPERATORS or "Cast" in node.op_type) and y.dtype.kind == "f":
            settled |= (y.astype(dtype) == y) & (dtype != dtypes.FLOAT64 or "Cast" in node.op_type)
        draw = (1 - _COMMON) * self._draw(y.shape) + _COMMON * self._draw(())
        return np.where(settled, y, y + np.copysign(size, y.real) * draw)

    def _off_by_a_step(self, x: Array) -> Array:
        bounds = np.iinfo(x.dtype)
        step = np.rint(0.75 * self._draw(x.shape) + 0.25 * self._draw(()))  # Kernels may also lean one way.
        return np.asarray(np.clip(x + step, bounds.min, bounds.max)).astype(x.dtype)

    def _draw(self, shape: tuple[int, ...]) -> Array:
        """Uniform in [-1, 1]."""
        return np.asarray(self._sign * self._random.uniform(-1, 1, shape))


def _is_fusable(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].producer() is not None


def _has_quantized_weights(node: ir.Node) -> bool:
    """TFLite's kernels then round the activations to eight bits too."""
    weights = node.inputs[1] if node.op_type in _PRODUCTS else None
    source = None if weights is None else weights.producer()
    return source is not None and source.op_type == "DequantizeLinear"


def _is_requantized(node: ir.Node, inputs: list[Value], result: Value) -> bool:
    if not isinstance(result, np.ndarray) or result.dtype not in _QUANTIZED:
        return False
    return node.op_type.startswith("Q") or (node.op_type == "Cast" and inputs[0].itemsize > result.itemsize)


def _at_the_limits(y: Array, dtype: DType) -> Array:
    if y.dtype.kind == "c":
        return y
    info, y = limits(dtype), widened(y)
    smallest = float(info.smallest_subnormal if dtype == dtypes.FLOAT16 else info.smallest_normal)
    size = np.abs(y)
    return np.where(size > float(info.max), y * np.inf, np.where(size < smallest, -0.0 * y, y))
