"""MatMulNBits, whose weights stay as small as they are in the model."""

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.anchors import BlockProduct
from refrt.compiler.ir.assembly import pad_axis
from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import Constant, Tensor, need
from refrt.compiler.lowering.contrib.common import biased, lowers_contrib
from refrt.compiler.lowering.table import FLOATS, Attributes, Site
from refrt.model import graphs

_BLOCK_SIZES = (16, 32, 64, 128, 256)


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
    site: Site,
) -> Tensor:
    """`accuracy_level` is the least precision that A may have. Below 4, for bytes, it stays float32."""
    need(accuracy_level in range(5) and min(K, N) > 0 and a.shape[-1:] == (K,), "the attributes do not fit")
    blocks = -(-K // block_size)
    shape = (N, blocks, block_size * bits // 8)
    need(product(codes.shape) == product(shape) and product(scales.shape) == N * blocks, "the weights do not fit")
    need(zeros is None or product(zeros.shape) == N * -(-blocks * bits // 8), "the zero points do not fit")
    if K % block_size:
        a = pad_axis(a, -1, 0, -K % block_size, 0, range(a.rank))
    y = BlockProduct(a, codes.with_sizes(shape), scales, zeros, bits, may_round_left=accuracy_level == 4)
    return biased(site.backend.expand(y), bias)
