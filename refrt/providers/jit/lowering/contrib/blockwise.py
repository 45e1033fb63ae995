"""MatMulNBits, whose weights stay as small as they are in the model."""

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.providers.jit.kernels.blockwise import BlockMicro
from refrt.providers.jit.kernels.formula import Sink
from refrt.providers.jit.kernels.product import launch_product
from refrt.providers.jit.lowering.contrib.common import biased, lowers_contrib
from refrt.providers.jit.lowering.table import FLOATS, Attributes
from refrt.providers.jit.tracing.assembly import pad_axis
from refrt.providers.jit.tracing.commands import constant_view
from refrt.providers.jit.tracing.scheduler import Scheduler
from refrt.providers.jit.tracing.sizes import product
from refrt.providers.jit.tracing.tensors import Anchor, Constant, Tensor, need
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32

_BLOCK_SIZES = (16, 32, 64, 128, 256)


class BlockProduct(Anchor):
    """`codes` is [columns, blocks, bytes], and `left` has a whole number of blocks."""

    def __init__(self, left: Tensor, codes: Constant, scales: Constant, zeros: Constant | None, bits: int) -> None:
        super().__init__((*left.shape[:-1], codes.shape[0]), FLOAT32, [left])
        self._codes, self._scales, self._zeros, self._bits = codes, scales, zeros, bits

    def _zero_points(self) -> Array:
        columns, blocks, _ = self._codes.sizes
        if self._zeros is None:
            return np.broadcast_to(np.uint8(1 << self._bits - 1), (columns, blocks))
        shifted = self._zeros.load().reshape(columns, -1, 1) >> np.arange(0, 8, self._bits, dtype=np.uint8)
        return (shifted & (1 << self._bits) - 1).reshape(columns, -1)[:, :blocks]

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        (left,), (columns, blocks, length) = self.inputs, self._codes.sizes
        micro = BlockMicro.of(scheduler.commands.target, columns, self._bits, length * 8 // self._bits)
        packed = scheduler.weights.prepared(
            self._codes,
            (micro, self._scales.key, self._zeros and self._zeros.key),
            lambda codes: micro.pack_blocks(codes, self._scales.load().reshape(columns, blocks), self._zero_points()),
        )
        first_block = scheduler.dense(left, range(left.rank)).sliced(left.rank - 1, 0, micro.block_size)
        taps = range(0, blocks * micro.block_size, micro.block_size)
        launch_product(scheduler.commands, micro, first_block, constant_view(packed).permuted([]), sink, 0, taps)


def _odd_blocks(node: ir.Node, attributes: Attributes) -> str | None:
    codes, scales, zeros, groups = (*node.inputs[1:5], None, None)[:4]
    if attributes["bits"] not in (2, 4, 8) or attributes["block_size"] not in _BLOCK_SIZES:
        return "it has no kernel for blocks of this size"
    if groups is not None or attributes["weight_prepacked"]:
        return "its weights are reordered"
    in_bytes = all(value is None or graphs.dtype_of(value) == np.uint8 for value in (codes, zeros))
    return None if in_bytes and graphs.dtype_of(scales) in FLOATS else "its parameters have other types than usual"


@lowers_contrib("MatMulNBits", constants=["codes", "scales", "zeros"], declines=_odd_blocks)
def matmul_nbits(
    a: Tensor,
    codes: Constant,
    scales: Constant,
    zeros: Constant | None = None,
    groups: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int,
    bits: int,
    block_size: int,
    weight_prepacked: int,
) -> Tensor:
    """A stays float32, which meets every `accuracy_level`."""
    need(accuracy_level in range(5) and min(K, N) > 0 and a.shape[-1:] == (K,), "the attributes do not fit")
    blocks = -(-K // block_size)
    shape = (N, blocks, block_size * bits // 8)
    need(product(codes.shape) == product(shape) and product(scales.shape) == N * blocks, "the weights do not fit")
    need(zeros is None or product(zeros.shape) == N * -(-blocks * bits // 8), "the zero points do not fit")
    if K % block_size:
        a = pad_axis(a, -1, 0, -K % block_size, 0, range(a.rank))
    return biased(BlockProduct(a, codes.with_sizes(shape), scales, zeros, bits), bias)
