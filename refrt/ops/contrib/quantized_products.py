"""Products of 8-bit matrices, with their scales applied."""

import numpy as np

from refrt.ops.checks import single
from refrt.ops.contrib.common import contrib_op, given, require_bytes, require_floats
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.quantization import dynamic_quantize_linear
from refrt.ops.quantized_products import as_matrices, matmul_integer, requantize
from refrt.values.arrays import Array


def _sums(a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None) -> Array:
    require_bytes("A", a, a_zero_point)
    require_bytes("B", b, b_zero_point)
    return matmul_integer(a, b, a_zero_point, b_zero_point)


@contrib_op("MatMulIntegerToFloat", types=["a_scale"])
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    require_floats(a_scale=a_scale, b_scale=b_scale, bias=bias)
    a, b, added_axes = as_matrices(a, b)
    y = _sums(a, b, a_zero_point, b_zero_point).astype(a_scale.dtype)
    scale = a_scale * b_scale
    scale = scale.reshape(()) if scale.size == 1 else scale
    require_broadcast("the product of the scales", scale, y.shape)
    require_broadcast("bias", bias, y.shape)
    y *= scale
    if bias is not None:
        y += bias
    return y.squeeze(added_axes)


@contrib_op("DynamicQuantizeMatMul", types=["a"])
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    require_floats(A=a)
    levels, a_scale, a_zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, a_scale.astype(a.dtype), b_scale, a_zero_point, b_zero_point, bias)


@contrib_op("QGemm", types=[("y_zero_point", np.float32)])
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """C is int32, at the scale of the product. Without `y_scale` the result stays a float."""
    require_shape("A", a, "M", "K")
    require_shape("B", b, "K", "N")
    sums = _sums(a.T if transA else a, b.T if transB else b, single("a_zero_point", a_zero_point), b_zero_point)
    require_broadcast("b_scale", b_scale, sums.shape[1:])
    require_broadcast("C", c, sums.shape)
    sums = sums if c is None else sums + c
    scale = alpha * single("a_scale", a_scale).astype(np.float64) * b_scale
    if y_scale is None:
        return (sums * scale).astype(a_scale.dtype)
    return requantize(sums, scale, y_scale, given("y_zero_point", y_zero_point))
