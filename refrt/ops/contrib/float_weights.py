"""Products with weights that are floats of four or eight bits, with a scale for each block of a row."""

import numpy as np

from refrt.ops.cast import convert
from refrt.ops.checks import require, require_positive, single
from refrt.ops.contrib.blockwise import panel_product, unpacked
from refrt.ops.contrib.caches import FLOAT8
from refrt.ops.contrib.common import contrib_op, require_floats
from refrt.ops.operands import require_shape
from refrt.ops.shape import ceil_div
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_FLOAT4 = dtypes.from_schema_name("float4e2m1")


def float4_values(packed: Array, dtype: DType) -> Array:
    """Each byte of the last axis as two floats, the first from its low bits."""
    require(packed.dtype == np.uint8, "weights of four bits must be packed into uint8.")
    return unpacked(packed, 4, packed.dtype).view(_FLOAT4).astype(dtype)


def scaled_in_blocks(weights: Array, scales: Array, block_size: int) -> Array:
    """Rows of weights times their blocks' scales. The last block may be short."""
    require_shape("the scales", scales, len(weights), ceil_div(weights.shape[1], block_size))
    return weights * scales[:, np.arange(weights.shape[1]) // block_size]


def _check(a: Array, b: Array, per_byte: int, scales: Array, bias: Array | None, block_size: int) -> None:
    require_positive("block_size", block_size)
    require_floats(A=a, bias=bias)
    require_shape("B", b, "N", "K")
    depth = b.shape[1] * per_byte
    require(
        depth and a.shape[-1:] == (depth,), f"the last axis of A must have K = {depth} elements, and K be positive."
    )
    require_shape("the scales", scales, len(b), ceil_div(depth, block_size))
    require_shape("bias", bias, len(b))


@contrib_op("MatMulBlockQuantizedFp4Weight", types=["a"], device=False)
def matmul_float4(
    a: Array,
    b: Array,
    weight_scale: Array,
    weight_scale_2: Array,
    input_scale: Array | None = None,
    bias: Array | None = None,
    *,
    block_size: int = 16,
) -> Array:
    """`weight_scale` holds the bytes of float8 scales. By the schema, `input_scale` changes nothing."""
    _check(a, b, 2, weight_scale, bias, block_size)
    require_floats(weight_scale_2=weight_scale_2, input_scale=input_scale)
    require(weight_scale.dtype == np.uint8, "weight_scale must be uint8.")
    scales = weight_scale.view(FLOAT8).astype(a.dtype) * single("weight_scale_2", weight_scale_2)
    y = panel_product(
        a, lambda rows: scaled_in_blocks(float4_values(b[rows], a.dtype), scales[rows], block_size), len(b)
    )
    return y if bias is None else y + bias


@contrib_op("MatMulBlockQuantizedFp8Weight", types=["a"], device=False)
def matmul_float8(
    a: Array,
    b: Array,
    b_scale: Array,
    a_scale: Array | None = None,
    bias: Array | None = None,
    *,
    block_size: int = 128,
) -> Array:
    _check(a, b, 1, b_scale, bias, block_size)
    require_floats(B=b, b_scale=b_scale, a_scale=a_scale)
    if a_scale is not None:
        step = single("a_scale", a_scale)
        a = convert(a / step, FLOAT8).astype(a.dtype) * step
    y = panel_product(a, lambda rows: scaled_in_blocks(b[rows], b_scale[rows], block_size), len(b))
    return y if bias is None else y + bias
