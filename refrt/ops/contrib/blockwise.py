"""Weights that are quantized in blocks of a few bits an element, as language models carry them."""

from typing import Any

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import normalize_axis, one_of, require, require_positive
from refrt.ops.contrib.common import contrib_op, require_floats, supported
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_shape
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

_PANEL = 1 << 19
"""How many weights are dequantized at a time, so that the whole matrix never exists as floats."""


def _unpacked(packed: Array, bits: int, dtype: DType) -> Array:
    """Each byte of the last axis as its 8 // bits codes, lowest first."""
    if bits == 8:
        return packed.astype(dtype)
    xp = namespace(packed)
    codes = (xp.arange(256)[:, None] >> xp.arange(0, 8, bits)) & (2**bits - 1)
    unpacked: Array = codes.astype(dtype).take(packed, axis=0)
    return unpacked.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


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
    xp = namespace(a)
    one_of("accuracy_level", accuracy_level, range(5))
    supported("bits", bits, (2, 4, 8))
    supported("weight_prepacked", weight_prepacked, (0,))
    for name, size in (("K", K), ("N", N), ("block_size", block_size)):
        require_positive(name, size)
    require_floats(A=a, scales=scales, bias=bias)
    require(a.shape[-1:] == (K,), f"the last axis of A must have K = {K} elements.")
    require_shape("bias", bias, N)
    limits.check_tensor_size((*a.shape[:-1], N), a.itemsize)
    rows = a.reshape(-1, K)
    y: Array = xp.zeros((len(rows), N), a.dtype)
    if b.size:  # Empty weights stand for a projection that is left out.
        weights = _Weights(b, scales.astype(a.dtype, copy=False), zero_points, g_idx, (N, K), bits, block_size)
        step = max(_PANEL // K, 1) if xp is np else N
        for start in range(0, N, step):
            y[:, start : start + step] = rows @ weights[start : start + step].T
    if bias is not None:
        y += bias
    return y.reshape(*a.shape[:-1], N)


class _Weights:
    """MatMulNBits' matrix of [N, K], whose rows are dequantized on request. Older exports flatten the parameters."""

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
        blocks = -(-self._depth // block_size)
        require(packed.dtype == np.uint8, "B must be uint8.")
        self._packed = _reshaped("B", packed, count, blocks, block_size * bits // 8)
        self._scales = _reshaped("scales", scales, count, blocks)
        self._bits, self._groups = bits, groups
        if zero_points is None:
            self._zeros = namespace(scales).broadcast_to(
                namespace(scales).full(1, 2 ** (bits - 1), scales.dtype), (count, blocks)
            )
        elif zero_points.dtype == np.uint8:
            zero_points = _reshaped("zero_points", zero_points, count, -(-blocks * bits // 8))
            self._zeros = _unpacked(zero_points, bits, scales.dtype)[:, :blocks]
        else:
            self._zeros = _reshaped("zero_points", zero_points, count, blocks)
        if groups is not None:
            require(groups.ndim == 1 and len(groups) >= self._depth, "g_idx must name a block for each of K features.")
            require_below("g_idx", groups, blocks)

    def __getitem__(self, rows: slice) -> Array:
        weights = _unpacked(self._packed[rows], self._bits, self._scales.dtype)
        if self._groups is None:
            weights -= self._zeros[rows, :, None]
            weights *= self._scales[rows, :, None]
        weights = weights.reshape(len(weights), -1)[:, : self._depth]
        if self._groups is not None:
            groups = self._groups[: self._depth]
            weights = (weights - self._zeros[rows][:, groups]) * self._scales[rows][:, groups]
        return weights


def _reshaped(name: str, x: Array, *shape: int) -> Array:
    require(x.size == np.prod(shape), f"{name} must hold {list(shape)} elements, but has shape {list(x.shape)}.")
    return x.reshape(shape)


@contrib_op("GatherBlockQuantized", types=["scales"], widen=False)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is gathered is dequantized. An index out of range gives zeros."""
    xp, working = namespace(data), dtypes.FLOAT64 if scales.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    gather_axis, quantize_axis = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    in_bytes = data.dtype == np.uint8
    per_byte = 8 // supported("bits", bits, (2, 4, 8)) if in_bytes else 1
    if block_size < 0 or (per_byte > 1 and gather_axis in (quantize_axis, data.ndim - 1)):
        raise InvalidModelError("block_size must not be negative, and packed data is gathered along another axis.")
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    block_size = block_size or max(shape[quantize_axis], 1)
    blocked = tuple(-(-size // block_size) if axis == quantize_axis else size for axis, size in enumerate(shape))
    require_floats(scales=scales)
    if data.dtype in dtypes.FLOATS:
        require(zero_points is None, "float data has no zero points.")
    else:
        require_shape("scales", scales, *blocked)
    require_shape("zero_points", zero_points, *blocked[:-1], -(-blocked[-1] // per_byte))
    limits.check_tensor_size((*shape[:gather_axis], indices.size, *shape[gather_axis + 1 :]), working.itemsize)

    size, flat = shape[gather_axis], indices.reshape(-1).astype(np.int64)
    valid = (flat >= -size) & (flat < size)
    picked = xp.where(valid, flat, 0) % max(size, 1)

    def gathered(x: Array, positions: Array) -> Array:
        part: Array = x[(slice(None),) * gather_axis + (positions,)]
        return _unpacked(part, bits, working) if x.dtype == np.uint8 else part.astype(working)

    def spread(parameter: Array) -> Array:
        """One value for each gathered element."""
        if gather_axis == quantize_axis:
            return gathered(parameter, picked // block_size)
        part = gathered(parameter, picked)[..., : blocked[-1]]
        blocks: Array = xp.arange(shape[quantize_axis]) // block_size
        return part.take(blocks, axis=quantize_axis)

    y: Array = gathered(data, picked)
    y -= (2 ** (bits - 1) if in_bytes else 0) if zero_points is None else spread(zero_points)
    y *= spread(xp.broadcast_to(scales, blocked))
    y[(slice(None),) * gather_axis + (~valid,)] = 0
    return y.reshape((*shape[:gather_axis], *indices.shape, *shape[gather_axis + 1 :]))
