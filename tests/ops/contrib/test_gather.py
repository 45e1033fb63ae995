"""GatherBlockQuantized."""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, levels
from tests.ops.tensors import i32, i64


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_gather_packed_blocks(bits, with_zeros):
    zeros = [levels(np.uint8, 6, -(-3 * bits // 8))] * with_zeros
    inputs = levels(np.uint8, 6, 6 * bits), np.array([[0, -1], [3, 6]]), floats(6, 3), *zeros
    agree("GatherBlockQuantized", *inputs, bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (1, 1), (2, 1), (-1, -1)])
def test_gather_4_bit_blocks(dtype, gather_axis, quantize_axis):
    blocked = [3, 20, 18]
    blocked[quantize_axis] = 2
    data, zeros = (levels(np.uint8, *shape).astype(dtype) for shape in ([3, 20, 18], blocked))
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    agree("GatherBlockQuantized", data, i32([-1, 2]), floats(*blocked), zeros, block_size=16, constant=(0, 3), **axes)


def test_gather_float8_rows():
    data = floats(4, 20).astype(ml_dtypes.float8_e4m3fn)
    agree("GatherBlockQuantized", data, i32([3, 0]), floats(1, 1), block_size=0, constant=(0,))


@pytest.mark.parametrize(
    ("packed_type", "row_bytes"),
    {0: 1024, 1: 512, 30: 512, 2: 144, 6: 176, 8: 272, 13: 176, 14: 210, 42: 72}.items()
    | {16: 66, 17: 74, 18: 98, 20: 144, 22: 82, 23: 136}.items(),
)
def test_rows_in_the_formats_of_gguf(packed_type, row_bytes):
    data = levels(np.uint8, 3, row_bytes) & 0xBF  # No scale is infinite.
    agree("GatherPacked", data, i64([[2, 1], [-1, 3]]), K=256, packed_type=packed_type, output_dtype=1)
