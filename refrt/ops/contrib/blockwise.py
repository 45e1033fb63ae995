"""Products with weights that are quantized in blocks of a few bits an element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refrt import limits
from refrt.ops.checks import one_of, require, require_positive
from refrt.ops.contrib.common import contrib_op, require_floats, supported
from refrt.ops.data_checks import require_below
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_shape
from refrt.ops.shape import ceil_div, checked_shape
from refrt.ops.sums import product
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

_PANEL = 1 << 19
"""How many weights are dequantized at a time, so that the whole matrix never exists as floats."""

_FP4_MAGNITUDES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4], np.float32)
_NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_BNB4_LEVELS = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]), _NF4_LEVELS
"""What the 16 codes of bitsandbytes stand for, by `quant_type`. NF4's are quantiles of a normal distribution."""


def unpacked(packed: Array, bits: int, dtype: DType) -> Array:
    """Each byte of the last axis as its 8 // bits codes, lowest first."""
    if bits == 8:
        return packed.astype(dtype)
    xp = namespace(packed)
    codes = (xp.arange(256)[:, None] >> xp.arange(0, 8, bits)) & (2**bits - 1)
    return codes.astype(dtype).take(packed, axis=0).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _product_shape(a: Any, *others: Any, N: int, **attributes: Any) -> list[Any]:
    return [None if a is None else (*a[:-1], N)]


@contrib_op("MatMulNBits", types=["a"], shapes=_product_shape)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` is the least precision allowed for A. A keeps its own here, which meets every level."""
    one_of("accuracy_level", accuracy_level, range(5))
    supported("bits", bits, (2, 4, 8))
    supported("weight_prepacked", weight_prepacked, (0,))
    _check_sizes(K, N, block_size)
    require_floats(A=a, scales=scales, bias=bias)
    require(a.shape[-1:] == (K,), f"the last axis of A must have K = {K} elements.")
    require_shape("bias", bias, N)
    if b.size:
        weights = BlockMatrix(b, scales.astype(a.dtype, copy=False), zero_points, g_idx, (N, K), bits, block_size)
        y = panel_product(a, weights.rows, N)
    else:  # Empty weights stand for a projection that is left out.
        y = namespace(a).zeros(checked_shape((*a.shape[:-1], N), a.dtype), a.dtype)
    if bias is not None:
        y += bias
    return y


def _check_sizes(depth: int, count: int, block_size: int) -> None:
    for name, size in (("K", depth), ("N", count), ("block_size", block_size)):
        require_positive(name, size)


def panel_product(a: Array, weight_rows: Callable[[slice], Array], count: int) -> Array:
    """`a` times the transpose of a matrix of `count` rows, a panel of which `weight_rows` gives at a time."""
    xp, depth = namespace(a), a.shape[-1]
    shape = checked_shape((*a.shape[:-1], count), a.dtype)
    rows = a.reshape(-1, depth)
    y = xp.empty((len(rows), count), a.dtype)
    step = max(_PANEL // depth, 1) if xp is np else count
    for start in range(0, count, step):
        panel = slice(start, min(start + step, count))
        y[:, panel] = product(rows, weight_rows(panel).T)
    return y.reshape(shape)


class BlockMatrix:
    """A matrix of [N, K] in MatMulNBits' format. Older exports flatten the parameters."""

    def __init__(
        self,
        packed: Array,
        scales: Array,
        zero_points: Array | None,
        groups: Array | None,
        shape: tuple[int, int],
        bits: int,
        block_size: int,
    ) -> None:
        count, self._depth = shape
        blocks = ceil_div(self._depth, block_size)
        require(packed.dtype == np.uint8, "B must be uint8.")
        self._packed = _reshaped("B", packed, count, blocks, block_size * bits // 8)
        self._scales = _reshaped("scales", scales, count, blocks)
        self._bits, self._groups = bits, groups
        if zero_points is None:
            xp = namespace(scales)
            self._zeros = xp.broadcast_to(xp.full(1, 2 ** (bits - 1), scales.dtype), (count, blocks))
        elif zero_points.dtype == np.uint8:
            zero_points = _reshaped("zero_points", zero_points, count, ceil_div(blocks * bits, 8))
            self._zeros = unpacked(zero_points, bits, scales.dtype)[:, :blocks]
        else:
            self._zeros = _reshaped("zero_points", zero_points, count, blocks)
        if groups is not None:
            require(groups.ndim == 1 and len(groups) >= self._depth, "g_idx must name a block for each of K features.")
            require_below("g_idx", groups, blocks)

    def rows(self, rows: slice) -> Array:
        """Some rows, dequantized."""
        weights = unpacked(self._packed[rows], self._bits, self._scales.dtype)
        if self._groups is None:
            weights -= self._zeros[rows, :, None]
            weights *= self._scales[rows, :, None]
        weights = weights.reshape(len(weights), -1)[:, : self._depth]
        if self._groups is not None:
            groups = self._groups[: self._depth]
            weights = (weights - self._zeros[rows][:, groups]) * self._scales[rows][:, groups]
        return weights


def _reshaped(name: str, x: Array, *shape: int) -> Array:
    require(x.size == math.prod(shape), f"{name} must hold {list(shape)} elements, but has shape {list(x.shape)}.")
    return x.reshape(shape)


@contrib_op("MatMulBnb4", types=["a"])
def matmul_bnb4(
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Array:
    """The blocks run on across the rows of [N, K], and a byte holds its first code in its high bits.

    `training_mode` only keeps onnxruntime from preparing the weights.
    """
    one_of("training_mode", training_mode, (0, 1))
    _check_sizes(K, N, block_size)
    limits.check_tensor_size([block_size], a.itemsize)
    require_floats(A=a, absmax=absmax)
    require(b.dtype == np.uint8, "B must be uint8.")
    depth = K if transB else N
    require(a.shape[-1:] == (depth,), f"the last axis of A must have {depth} elements.")
    packed, scales = _reshaped("B", b, ceil_div(N * K, 2)), _reshaped("absmax", absmax, ceil_div(N * K, block_size))
    xp, levels = namespace(a), _BNB4_LEVELS[one_of("quant_type", quant_type, (0, 1))]
    pairs = xp.asarray(levels[np.column_stack(np.divmod(np.arange(256), 16))], a.dtype)

    def weight_rows(rows: slice) -> Array:
        start, stop = rows.start * K, rows.stop * K
        values = pairs.take(packed[start // 2 : ceil_div(stop, 2)], axis=0).reshape(-1)[start % 2 :]
        factors = scales[start // block_size : ceil_div(stop, block_size)].repeat(block_size)[start % block_size :]
        return (values[: stop - start] * factors[: stop - start]).reshape(-1, K)

    return panel_product(a, weight_rows, N) if transB else matmul(a, weight_rows(slice(0, N)))


@contrib_op("MatMulFpQ4", types=["a"], device=False)
def matmul_fp_q4(a: Array, b: Array, b_shape: Array, *, blk_quant_type: int = 1) -> Array:
    """Each column is a run of blocks: a scale, in type 1 a zero point, and 32 levels with the first 16 in low bits."""
    zero_points = supported("blk_quant_type", blk_quant_type, (0, 1))
    layout = np.dtype([("scale", "<f4", (1,)), ("zero", "u1", (zero_points,)), ("levels", "u1", (16,))])
    require_floats(A=a)
    require_shape("B_shape", b_shape, 2)
    depth, width = checked_shape(b_shape, a.dtype)
    count = ceil_div(depth, 32)
    size = width * count * layout.itemsize
    require(b.dtype == np.uint8 and b.size == size, f"B must hold {size} bytes for a matrix of {depth} by {width}.")
    blocks = b.flatten().view(layout)
    levels = np.concatenate([blocks["levels"] & 15, blocks["levels"] >> 4], axis=1).astype(a.dtype)
    columns = (levels - (blocks["zero"] if zero_points else 8)) * blocks["scale"]
    return matmul(a, columns.reshape(width, count * 32)[:, :depth].T)
