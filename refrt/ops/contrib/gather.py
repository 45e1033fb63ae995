"""Look-ups in an embedding table that is quantized in blocks."""

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.cast import convert
from refrt.ops.checks import float_type, normalize_axis, require
from refrt.ops.contrib.blockwise import unpacked
from refrt.ops.contrib.common import contrib_op, require_floats, require_integers, supported
from refrt.ops.gguf import dequantize_packed
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.shape import ceil_div, checked_shape, select_along
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

# GGUF's numbers for the types of its tensors.
_GGUF_FLOATS = {0: dtypes.FLOAT32, 1: dtypes.FLOAT16, 30: dtypes.BFLOAT16}
_GGUF_BLOCKS = {
    2: "q4_0",
    6: "q5_0",
    8: "q8_0",
    13: "q5_k",
    14: "q6_k",
    42: "q2_0",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    20: "iq4_nl",
    22: "iq2_s",
    23: "iq4_xs",
}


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
    require_floats(scales=scales)
    xp, working = namespace(data), dtypes.FLOAT64 if scales.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    gather_axis, quantize_axis = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    in_bytes = data.dtype == np.uint8
    per_byte = 8 // supported("bits", bits, (2, 4, 8)) if in_bytes else 1
    if block_size < 0 or (per_byte > 1 and gather_axis in (quantize_axis, data.ndim - 1)):
        raise InvalidModelError("block_size must not be negative, and packed data is gathered along another axis.")
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    block_size = block_size or max(shape[quantize_axis], 1)
    blocked = tuple(ceil_div(size, block_size) if axis == quantize_axis else size for axis, size in enumerate(shape))
    _check_parameters(data, scales, zero_points, blocked, per_byte)
    result_shape = checked_shape((*shape[:gather_axis], *indices.shape, *shape[gather_axis + 1 :]), working)
    picked, outside = _picked(indices, shape[gather_axis])

    def gathered(x: Array, positions: Array) -> Array:
        part = select_along(x, gather_axis, positions)
        return unpacked(part, bits, working) if x.dtype == np.uint8 else part.astype(working)

    def spread(parameter: Array) -> Array:
        """One value for each gathered element."""
        if gather_axis == quantize_axis:
            return gathered(parameter, picked // block_size)
        part = gathered(parameter, picked)[..., : blocked[-1]]
        return part.take(xp.arange(shape[quantize_axis]) // block_size, axis=quantize_axis)

    y = gathered(data, picked)
    if zero_points is not None:
        y -= spread(zero_points)
    elif in_bytes:
        y -= 2 ** (bits - 1)
    y *= spread(xp.broadcast_to(scales, blocked))
    xp.moveaxis(y, gather_axis, 0)[outside] = 0
    return y.reshape(result_shape)


def _check_parameters(
    data: Array, scales: Array, zero_points: Array | None, blocked: tuple[int, ...], per_byte: int
) -> None:
    """`blocked` is the shape of one value for each block. Only the scales of float data may broadcast to it."""
    if data.dtype in dtypes.FLOATS:
        require(zero_points is None, "float data has no zero points.")
        require_broadcast("scales", scales, blocked)
    else:
        require_shape("scales", scales, *blocked)
    require_shape("zero_points", zero_points, *blocked[:-1], ceil_div(blocked[-1], per_byte))


def _picked(indices: Array, size: int) -> tuple[Array, Array]:
    """A list of positions that can all be read, and which of them stand in for an index out of range."""
    flat = indices.reshape(-1).astype(np.int64)
    outside = (flat < -size) | (flat >= size)
    return namespace(flat).where(outside, 0, flat) % max(size, 1), outside


@contrib_op("GatherPacked", device=False)
def gather_packed(data: Array, indices: Array, *, K: int, packed_type: int, output_dtype: int = 16) -> Array:
    """Rows of `K` values in a format of GGUF. An index out of range picks the first row."""
    supported("packed_type", packed_type, sorted([*_GGUF_FLOATS, *_GGUF_BLOCKS]))
    require_integers(indices=indices)
    require(data.dtype == np.uint8 and data.ndim == 2 and len(data), "data must be a matrix of uint8 with some rows.")
    checked_shape((*indices.shape, data.shape[1]), data.dtype)
    raw = data[np.where((indices >= 0) & (indices < len(data)), indices, 0)].reshape(-1)
    shape = (*indices.shape, K)
    if packed_type in _GGUF_BLOCKS:
        return dequantize_packed(
            raw, format=f"gguf:{_GGUF_BLOCKS[packed_type]}", shape=shape, output_dtype=output_dtype
        )
    require_shape("data", data, "rows", K * _GGUF_FLOATS[packed_type].itemsize)
    return convert(raw.view(_GGUF_FLOATS[packed_type]), float_type("output_dtype", output_dtype)).reshape(shape)
