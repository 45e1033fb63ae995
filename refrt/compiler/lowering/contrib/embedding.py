"""GatherBlockQuantized, which dequantizes only what it gathers."""

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.tensors import Constant, Take, Tensor, need, where
from refrt.compiler.lowering.contrib.common import lowers_contrib
from refrt.compiler.lowering.indexing import along, positions
from refrt.compiler.lowering.table import FLOATS, Attributes, axis_of
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, INT32, INT64, UINT8

_CODES = frozenset(dtypes.from_schema_name(name) for name in ("uint8", "int4", "uint4", "int2", "uint2"))


def _odd_types(node: ir.Node, attributes: Attributes) -> str | None:
    data, indices, scales, *zeros = (graphs.dtype_of(value) for value in node.inputs if value is not None)
    usual = indices in (INT32, INT64) and scales in FLOATS and all(dtype == data for dtype in zeros)
    return None if usual else "its inputs have other types than usual"


@lowers_contrib(
    "GatherBlockQuantized",
    types=_CODES,
    constants=["data", "zeros"],
    converts=["data", "zeros"],
    widen=False,
    declines=_odd_types,
)
def gather_block_quantized(
    data: Constant,
    indices: Tensor,
    scales: Tensor,
    zeros: Constant | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Tensor:
    """An index out of range gives zeros."""
    gathered, quantized, in_bytes = (
        axis_of(gather_axis, data.rank),
        axis_of(quantize_axis, data.rank),
        data.dtype == UINT8,
    )
    bits = bits if in_bytes else dtypes.bit_width(data.dtype)
    need(bits in (2, 4, 8) and block_size >= 0 and not data.is_empty, "the attributes do not fit")
    per_element = 8 // bits if in_bytes else 1
    need(per_element == 1 or gathered not in (quantized, data.rank - 1), "packed data is gathered along its codes")
    sizes = [*data.sizes[:-1], data.sizes[-1] * per_element]
    block_size = block_size or sizes[quantized]
    blocked = tuple(-(-size // block_size) if axis == quantized else size for axis, size in enumerate(sizes))
    need(scales.shape == blocked, "the scales do not fit")
    need(zeros is None or zeros.sizes == (*blocked[:-1], -(-blocked[-1] // per_element)), "the zero points do not fit")

    shape, count = (*sizes[:gathered], *indices.shape, *sizes[gathered + 1 :]), sizes[gathered]
    ids = along(indices.cast(INT64), gathered, len(shape))
    inside = (ids < count).apply("and", ids > -count - 1)
    places = [
        positions(size, axis + (indices.rank - 1) * (axis > gathered), len(shape)) for axis, size in enumerate(sizes)
    ]
    places[gathered] = where(inside, where(ids < 0, ids + count, ids), 0)
    blocks = [place / block_size if axis == quantized else place for axis, place in enumerate(places)]

    def picked(table: Tensor, at: list[Tensor]) -> Tensor:
        return Take(table, dict(enumerate(at)), [None] * len(shape), shape)

    def codes(table: Constant, at: list[Tensor]) -> Tensor:
        """Signed codes come with the offset that `_in_bytes` gives them."""
        shifts, field = np.arange(0, 8, bits), at[-1].apply("and", 8 // bits - 1)
        mask, weight = (
            Take(Constant.of(by_field), {0: field}, [None] * field.rank, field.shape)
            for by_field in (((1 << bits) - 1 << shifts).astype(np.uint8), (0.5**shifts).astype(np.float32))
        )
        return picked(_in_bytes(table), [*at[:-1], at[-1] / (8 // bits)]).apply("and", mask).cast(FLOAT32) * weight

    middle = 0 if data.dtype.name.startswith("u") and not in_bytes else 1 << bits - 1
    centred = codes(data, places) - (middle if zeros is None else codes(zeros, blocks))
    return where(inside, centred * picked(scales, blocks).cast(FLOAT32), 0).cast(scales.dtype)


def _in_bytes(table: Constant) -> Constant:
    """Codes of a few bits, which are held in a byte each, packed along the last axis and raised to start at 0."""
    if table.dtype == UINT8:
        return table
    bits = dtypes.bit_width(table.dtype)
    sign, shape = (
        0 if table.dtype.name.startswith("u") else 1 << bits - 1,
        (*table.sizes[:-1], -(-table.sizes[-1] * bits // 8)),
    )

    def pack(array: Array) -> Array:
        packed = np.zeros(shape, np.uint8)
        for field, shift in enumerate(range(0, 8, bits)):
            part = array.view(np.uint8)[..., field :: 8 // bits]
            packed[..., : part.shape[-1]] |= (part & (1 << bits) - 1 ^ sign) << shift
        return packed

    return table.derived(shape, UINT8, pack, "in bytes")
